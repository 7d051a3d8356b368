"""What `plan --for` and `fill_config` give, checked by the frameworks' own classes."""

import json
from unittest import mock

import pytest
import torch
import yaml

from steadystep.contract import env
from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import Experiment, JobSettings, LearningRate
from steadystep.integrations.deepspeed import fill_config, initialize
from support.command_line import steadystep
from support.documents import job_document

SPEC = {"batch": {"globalSize": 96, "maxMicroSize": 5}, "duration": {"steps": 1000}}


@pytest.fixture
def plan(tmp_path):
    def plan(framework, replicas, **spec):
        path = tmp_path / "job.json"
        path.write_text(json.dumps(job_document(**SPEC | spec)))
        return steadystep("plan", path, "--for", framework, "--replicas", replicas)

    return plan


def rates_of(make_scheduler, peak, steps=1000):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=peak)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(steps + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def planned(rate):
    schedule = Schedule(LearningRate.model_validate(rate), 1000)
    return [schedule.rate_after(done) for done in range(1001)]


def test_accelerates_scheduler_is_as_many_times_longer_as_there_are_processes(plan):
    rate = {"schedule": "Cosine", "peak": 0.1, "warmupSteps": 10}
    spec = {"batch": {"globalSize": 8, "maxMicroSize": 1}, "duration": {"steps": 100}, "learningRate": rate}
    assert yaml.safe_load(plan("accelerate", 4, **spec).out) == {
        "num_processes": 4,
        "batch_size": 1,
        "gradient_accumulation_steps": 2,
        "max_train_steps": 100,
        "num_warmup_steps": 40,
        "num_training_steps": 400,
    }


def test_lightning_counts_nodes(plan):
    spec = {"batch": {"globalSize": 1024, "maxMicroSize": 16}, "gpusPerReplica": 8}
    settings = [yaml.safe_load(plan("lightning", nodes, **spec).out) for nodes in (1, 2, 8)]
    assert [one["accumulate_grad_batches"] for one in settings] == [8, 4, 1]
    assert {(one["devices"], one["batch_size"], one["max_steps"]) for one in settings} == {(8, 16, 1000)}


@pytest.mark.parametrize("final", [0, 0.01])
@pytest.mark.parametrize("shape", ["Constant", "Linear", "Cosine", "WarmupStableDecay"])
def test_transformers_builds_the_jobs_schedule(plan, shape, final):
    from transformers import get_scheduler

    rate = {"schedule": shape, "peak": 0.1, "final": final, "warmupSteps": 50}
    rate |= {"decaySteps": 200} if shape == "WarmupStableDecay" else {}
    settings = yaml.safe_load(plan("transformers", 2, learningRate=rate).out)

    lengths = (settings["warmup_steps"], settings["max_steps"], settings.get("lr_scheduler_kwargs"))
    rates = rates_of(lambda optimizer: get_scheduler(settings["lr_scheduler_type"], optimizer, *lengths), 0.1)
    # Its WarmupStableDecay warms up from the final rate.
    first = 50 if shape == "WarmupStableDecay" and final else 0
    assert rates[first:] == pytest.approx(planned(rate)[first:], abs=1e-12)
    assert settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"] * 2 == 96


@pytest.mark.parametrize("replicas", [1, 8])
@pytest.mark.parametrize("shape", ["Constant", "Linear", "Cosine"])
def test_deepspeed_takes_the_config_and_follows_the_schedule_to_within_a_step(plan, shape, replicas):
    from deepspeed.runtime import lr_schedules
    from deepspeed.runtime.config import DeepSpeedConfig

    rate = {"schedule": shape, "peak": 0.1, "warmupSteps": 50}
    config = json.loads(plan("deepspeed", replicas, learningRate=rate).out)
    with mock.patch.multiple("deepspeed.comm", get_rank=lambda: 0, get_world_size=lambda *_: replicas):
        parsed = DeepSpeedConfig(config)  # it asserts that micro size, accumulation and world size give the batch

    assert (parsed.world_size, parsed.train_batch_size, parsed.train_micro_batch_size_per_gpu) == (replicas, 96, 4)
    assert parsed.scheduler_params.get("total_num_steps") == (None if shape == "Constant" else 1000)
    kind = getattr(lr_schedules, parsed.scheduler_name)
    rates, ours = rates_of(lambda optimizer: kind(optimizer, **parsed.scheduler_params), 0.1), planned(rate)
    for done in range(1, 1001):
        assert rates[done] in (pytest.approx(ours[done]), pytest.approx(ours[done - 1]))


def test_fill_config_keeps_what_is_not_the_plans(monkeypatch):
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_num_steps": 7}}
    config = {"train_batch_size": "auto", "zero_optimization": {"stage": 2}, "scheduler": scheduler}
    assert fill_config(config) == config

    job = JobSettings(job_id="a", experiment=Experiment(global_batch_size=96, max_micro_batch_size=8, steps=1000))
    for name, value in {env.SETTINGS: job.model_dump_json(), env.WORLD_SIZE: "4", env.NUM_NODES: "2"}.items():
        monkeypatch.setenv(name, value)
    assert fill_config(config) == {
        "train_batch_size": 96,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 3,
        "zero_optimization": {"stage": 2},
        "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 1000, "warmup_num_steps": 7}},
    }
    monkeypatch.setenv(env.WORLD_SIZE, "10")
    monkeypatch.setenv(env.NUM_NODES, "5")
    with pytest.raises(ValueError, match="96 cannot be shared equally by 10 workers; it can be with 4 or 6 replicas"):
        fill_config(config)


def test_initialize_leaves_the_scripts_scheduler_alone_unless_the_job_has_a_schedule(monkeypatch):
    def start_job(**settings):
        job = JobSettings(job_id="a", experiment=Experiment(global_batch_size=8, steps=9, **settings))
        for name, value in {env.SETTINGS: job.model_dump_json(), env.WORLD_SIZE: "2", env.NUM_NODES: "2"}.items():
            monkeypatch.setenv(name, value)

    monkeypatch.setattr("deepspeed.initialize", dict)  # it returns its arguments
    arguments = {"config": {"train_batch_size": 1}, "lr_scheduler": torch.optim.lr_scheduler.ConstantLR}
    assert initialize(**arguments) == arguments

    start_job()
    sizes = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1}
    assert initialize(**arguments) == arguments | {"config": sizes}

    start_job(learning_rate=LearningRate(schedule="Constant", peak=1))
    with pytest.raises(ValueError, match="the script passes an lr_scheduler too"):
        initialize(**arguments)


@pytest.mark.parametrize(
    ("framework", "replicas", "spec", "words"),
    [
        ("lightning", 5, {}, "spec.batch.globalSize: 96 cannot be shared equally by 5 workers"),
        ("accelerate", 1, {"duration": {"epochs": 2}}, "spec.data.samples: required with epochs"),
        (
            "deepspeed",
            1,
            {"learningRate": {"schedule": "WarmupStableDecay", "peak": 1, "decaySteps": 5}},
            "spec.learningRate.schedule: DeepSpeed has no scheduler",
        ),
    ],
)
def test_nothing_is_rounded_or_guessed(plan, framework, replicas, spec, words):
    refused = plan(framework, replicas, **spec)
    assert (refused.code, refused.out) == (2, "")
    assert words in refused.err
