"""The integrations keep their framework's behaviour, or say what they cannot."""

from pathlib import Path

import pytest
import torch
from torch import nn

from steadystep.contract import env
from steadystep.contract.timeouts import Timeouts
from support.training import Lab, batches_of

JOB = {"resizeStrategy": "Relaunch", "duration": {"epochs": 3}, "learningRate": {"schedule": "Constant", "peak": 0.05}}
LIGHTNING, TRANSFORMERS = {"name": "lightning_with_hooks"}, {"name": "transformers_with_hooks"}


@pytest.fixture
def lab(tmp_path, python_with_frameworks):
    return Lab(tmp_path, python_with_frameworks, str(Path(__file__).with_name("hooked_scripts.py")))


def plain_weight(*, halving, skips=False, without_step=None):
    """Each epoch scales the samples by its number, and may halve the loss."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        points, layer = torch.randn(24, 3, dtype=torch.float64), nn.Linear(3, 1, dtype=torch.float64)
    optimizer = torch.optim.SGD(layer.parameters(), 0.05)
    for done, ids in enumerate(batches_of(24, 8, epochs=3)):
        epoch, kept = 1 + done // 3, [index for index in ids if not (skips and points[index, 0] < 0)]
        optimizer.zero_grad()
        (layer(points[kept] * epoch).square().mean() / (2**epoch if halving else 1)).backward()
        if done + 1 != without_step:
            optimizer.step()
    return layer.weight


@pytest.mark.parametrize("loaders", [0, 1])
def test_lightning_begins_each_epoch_once_through_relaunches_within_and_between_epochs(lab, loaders):
    run = lab.run({**LIGHTNING, "loaders": loaders}, 8, 2, resize="2:2,6:1", **JOB)

    assert run.weights["weight"] == 1 / 8
    torch.testing.assert_close(run.weights["layer.weight"], plain_weight(halving=True))
    assert "steadystep: warning" not in run.text


def test_a_batch_for_which_lightning_gets_no_loss_weighs_nothing(lab):
    run = lab.run({**LIGHTNING, "skips": True}, 8, 1, replicas=2, **JOB)
    torch.testing.assert_close(run.weights["layer.weight"], plain_weight(halving=True, skips=True))


def test_a_frameworks_step_that_is_not_finite_is_skipped(lab):
    run = lab.run({**LIGHTNING, "nan_in": 5}, 8, 2, replicas=2, **JOB)

    assert [line["step"] for line in run.log if line.get("skipped") == "non-finite"] == [5]
    torch.testing.assert_close(run.weights["layer.weight"], plain_weight(halving=True, without_step=5))


@pytest.mark.parametrize(("fault", "words"), [("flip_in", "layer.bias differs"), ("hang_in", "s into step 5, in")])
def test_a_frameworks_job_repairs_a_difference_or_a_hang(lab, monkeypatch, fault, words):
    monkeypatch.setenv(env.TIMEOUTS, Timeouts(heartbeat=0.25, step=3).model_dump_json())
    run = lab.run({**LIGHTNING, fault: 5}, 8, 2, replicas=2, checkpoint={"everySteps": 3}, **JOB)

    assert words in run.text
    assert run.column("step") == list(range(1, 10))
    torch.testing.assert_close(run.weights["layer.weight"], plain_weight(halving=True))


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_dataset_hears_of_each_epoch_under_transformers(lab, loaders):
    run = lab.run({**TRANSFORMERS, "loaders": loaders}, 8, 2, resize="4:2", **JOB)

    torch.testing.assert_close(run.weights["weight"], plain_weight(halving=False))
    assert "steadystep: warning" not in run.text


def test_a_reference_model_that_a_relaunch_loses_is_told_of(lab):
    run = lab.run({**TRANSFORMERS, "reference": True}, 8, 2, resize="5:2", **JOB)
    assert run.text.count("does not compute what it did when step 5 was saved: the loss differs") == 1


def test_alternating_optimizers_are_reported_by_the_guard_and_stop_completes_the_run(lab):
    run = lab.run({"name": "accelerate_with_two_optimizers"}, 8, 2, **JOB)

    assert run.text.count("In step 1 a second optimizer stepped") == 1
    assert len(run.log) == 2
    assert (run.output / "completed.json").exists()
