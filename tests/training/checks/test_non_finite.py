import pytest
import torch

from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

JOB = {"duration": {"steps": 20}, "replicas": 2}
MODES = pytest.mark.parametrize("reproducibility", ["Rounding", "Bitwise"])


@MODES
def test_a_passing_nan_costs_one_more_try(lab, reproducibility):
    run = lab.run(script(mishaps=[mishap("nan", 5, "forward", 1)]), 8, 2, reproducibility=reproducibility, **JOB)

    assert "Step 5 had a loss or a gradient that is not finite, but only at its first try" in run.text
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=20)))


@MODES
def test_one_that_stays_is_skipped_and_its_samples_are_named(lab, reproducibility):
    poisoned = script("Poisoned", 48, scheduler="cosine")
    run = lab.run(poisoned, 8, 1, reproducibility=reproducibility, resize="9:3", **JOB)

    batches = batches_of(48, 8, steps=20)
    expected = ["non-finite" if 7 in ids else None for ids in batches]
    assert [line.get("skipped") for line in run.log] == expected
    assert [note["skipped"] for note in lab.notes("steps") if note["is_main"]] == expected
    assert run.text.count("was skipped. Its cause may be among the samples 7.") == expected.count("non-finite") >= 3
    assert_same_experiment(run, plain_loop(poisoned, batches))


def test_ten_in_a_row_fail_the_job_and_its_checkpoints_stay_good(lab):
    mishaps = [mishap("nan", step, "forward", 0, always=True) for step in range(5, 20)]
    job = {**JOB, "checkpoint": {"everySteps": 2}, "backoffLimit": 6}
    run = lab.run(script("Normalized", 48, mishaps=mishaps), 8, expect=2, **job)

    assert "10 steps in a row, up to step 14" in run.text
    assert run.checkpoints
    for path in run.output.glob("checkpoints/*/state.pt"):
        assert all(one.isfinite().all() for one in torch.load(path, weights_only=True)["parts"]["model"].values())
    assert not (run.output / "model.pt").exists()


def test_weights_that_the_body_spoils_are_never_saved(lab):
    spoiled = script(mishaps=[mishap("spoil", 20, "body", 0, 1)])
    run = lab.run(spoiled, 8, checkpoint={"everySteps": 10}, expect=2, **JOB)

    assert "After step 20, 0.weight is not finite" in run.text
    assert run.checkpoints == [10]
    assert not (run.output / "model.pt").exists()
