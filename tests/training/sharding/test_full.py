"""Sharding Full, against a plain torch loop."""

import pytest
import torch

from steadystep.training.sharding.fsdp import OLDEST_TORCH
from support.training import (
    FRAMEWORK_WORKER,
    Lab,
    assert_same_experiment,
    batches_of,
    cosine,
    mishap,
    plain_loop,
    script,
)

pytestmark = pytest.mark.skipif(torch.__version__ < OLDEST_TORCH, reason="Full is refused on this torch")

FULL = {"sharding": "Full", "resizeStrategy": "Relaunch"}


def test_resizes_lose_no_step_and_the_checkpoint_resumes_unsharded(lab):
    """An epoch ends on one sample, which leaves workers idle."""
    tied = script("Tied", 31, scheduler="cosine", evaluate_at=[5])
    job = {"duration": {"steps": 16}}
    lab.run(tied, 10, 2, replicas=2, resize="3:4,7:3,12:0", **job, **FULL)
    assert sorted(note["step"] for note in lab.notes("steps") if note["is_main"]) == list(range(1, 13))
    run = lab.run(tied, 10, 2, **job)

    assert run.column("worldSize") == [2] * 3 + [4] * 4 + [3] * 5 + [1] * 4
    assert "warning" not in run.text
    assert_same_experiment(run, plain_loop(tied, batches_of(31, 10, steps=16)))
    at_five = plain_loop(script("Tied", 31), batches_of(31, 10, steps=5), cosine(0.02, 16)).problem
    scores = [note["loss"] for note in lab.notes("metrics") if note["step"] == 5]
    assert scores == pytest.approx([at_five.loss(at_five.model, torch.arange(28)).item()] * 4)


def test_passes_and_steps_with_no_target(lab):
    few = script("FewTargets", 31)
    run = lab.run(few, 6, 1, replicas=3, duration={"epochs": 2}, **FULL)

    assert_same_experiment(run, plain_loop(few, batches_of(31, 6, epochs=2)))


def test_the_gradient_is_the_mean_in_float32_too(lab):
    """FSDP2 takes another path than in float64."""
    run = lab.run(script("Half"), 9, replicas=3, duration={"steps": 4}, resize="2:1", **FULL)

    assert_same_experiment(run, plain_loop(script("Half"), batches_of(50, 9, steps=4)), tolerance=1e-5)


def test_after_a_kill_it_goes_back_to_its_checkpoint(lab):
    killed = script("Tied", mishaps=[mishap("SIGKILL", 6, "backward", 1)])
    run = lab.run(killed, 9, 2, replicas=2, duration={"steps": 9}, checkpoint={"everySteps": 4}, **FULL)

    assert "resuming after step 4" in run.text
    assert_same_experiment(run, plain_loop(killed, batches_of(50, 9, steps=9)))


def test_at_a_size_that_is_too_small_it_waits(lab):
    tied = script("Tied", memory=2500)
    run = lab.run(tied, 9, replicas=2, duration={"steps": 6}, resize="3:1,4:2", **FULL)

    assert "With 1 in the job, a worker needs" in run.text
    assert run.column("worldSize") == [2] * 6
    assert_same_experiment(run, plain_loop(tied, batches_of(50, 9, steps=6)))


def test_under_plain_python_and_under_a_launcher(new_lab):
    for workers in (1, 2):
        run = new_lab().run_without_agent(script("Tied"), workers, global_batch_size=9, steps=4, sharding="Full")

        assert_same_experiment(run, plain_loop(script("Tied"), batches_of(50, 9, steps=4)))


@pytest.mark.parametrize(
    ("problem", "arguments", "named"),
    [
        ("Tied", {"precision": "fp16"}, "precision fp16"),
        ("Tied", {"reproducibility": "Bitwise", "max_micro_batch_size": 2}, "Bitwise"),
        ("Awkward", {}, "parameters outside the model"),
        ("ShardedByTheScript", {}, "parameters outside the model"),
        ("WithPlainState", {}, "SummingSGD, whose step fails on sharded parameters"),
        ("DeepUnderAdagrad", {}, "Adagrad that has state before training"),
        ("DeepUnderAdafactor", {}, "Adafactor"),
    ],
)
def test_what_does_not_work_is_refused_by_name(lab, problem, arguments, named):
    run = lab.run_without_agent(script(problem), expect=1, global_batch_size=9, steps=2, sharding="Full", **arguments)

    assert "sharding Full does not go with" in run.text
    assert named in run.text.splitlines()[-1]


def test_workers_that_use_different_layers_are_refused(lab):
    run = lab.run(script("TwoHeads"), 4, replicas=2, duration={"steps": 9}, expect=2, **FULL)

    assert "does not go with micro-batches that use different layers" in run.text


def test_an_operation_in_place_may_follow_a_layer(lab):
    run = lab.run(script("InPlace"), 9, replicas=2, duration={"steps": 3}, **FULL)

    assert_same_experiment(run, plain_loop(script("InPlace"), batches_of(50, 9, steps=3)))


@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_a_framework_is_sharded_and_resized(tmp_path, python_with_frameworks, framework):
    lab, problem = Lab(tmp_path, python_with_frameworks, FRAMEWORK_WORKER), script("FewTargets", 31, sharded=True)
    job = {"duration": {"epochs": 2}, "learningRate": {"schedule": "Cosine", "peak": 0.1}, **FULL}
    run = lab.run(problem | {"framework": framework}, 6, 2, replicas=2, resize="4:3", **job)

    assert (lab.output / "checkpoints/step-00000012/shard-00002.safetensors").exists()
    assert_same_experiment(run, plain_loop(problem, batches_of(31, 6, epochs=2), cosine(0.1, 12)))
