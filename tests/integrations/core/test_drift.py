from dataclasses import replace

import pytest

from steadystep.contract.steplog import StepRecord
from steadystep.integrations._core.drift import StepFacts, drift

pytestmark = pytest.mark.unit


def facts(samples=24, rate=0.1, skipped=None, **changes):
    record = StepRecord(
        step=7, epoch=1, lr=rate, loss=1, samples=samples, data_digest="", world_size=4, time=0, skipped=skipped
    )
    sound = StepFacts(
        record=record,
        planned_samples=24,
        planned_rate=0.1,
        updates=1,
        scheduler_steps=1,
        scheduler_length=100,
        total_steps=100,
        has_unknown_scheduler=False,
        micro_batches=3,
    )
    return replace(sound, **changes)


@pytest.mark.parametrize(
    "changes",
    [{}, {"rate": 0.1 + 1e-9}, {"scheduler_steps": 4}, {"updates": 0, "scheduler_steps": 0, "skipped": "overflow"}],
)
def test_a_step_on_plan_passes(changes):
    assert drift(facts(**changes)) is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"samples": 16}, "Step 7 learned from 16 samples, where the plan has 24"),
        ({"updates": 3}, "stepped 3 times: gradients are not being accumulated"),
        ({"updates": 0}, "stepped 0 times"),
        ({"rate": 0.05}, "0.05, where the plan has 0.1: the script sets the rate itself"),
        ({"rate": 0.05, "scheduler_steps": 4}, "advances 4 times a step, once for each process"),
        ({"planned_rate": None, "scheduler_steps": 3}, "advances 3 times a step, once for each accumulation pass"),
        ({"planned_rate": None, "scheduler_steps": 12}, "once for each pass of each process"),
        ({"planned_rate": None, "scheduler_length": 300}, "built for the run's 300 passes, not its 100 steps"),
        ({"planned_rate": None, "has_unknown_scheduler": True}, "starts over at each resize"),
    ],
)
def test_drift_is_named_with_its_likely_cause(changes, words):
    assert words in drift(facts(**changes))
