"""Sharding Optimizer, against a plain torch loop and against the bytes of a run without it."""

import functools
from collections import Counter

import pytest
import torch

from support.training import Lab, assert_same_experiment, batches_of, mishap, plain_loop, script

STEPS = 16
BITWISE = {"duration": {"steps": STEPS}, "reproducibility": "Bitwise"}
SHARDED = {**BITWISE, "sharding": "Optimizer"}
# A resize at the end keeps the job from finishing before a replacement has joined.
OF_FOUR = {**SHARDED, "replicas": 4, "resize": f"{STEPS - 2}:4"}


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory, python):
    @functools.cache
    def run(problem):
        return Lab(tmp_path_factory.mktemp("unsharded"), python).run(script(problem), 10, 2, **BITWISE)

    return run


def assert_same_bytes(run, reference):
    assert run.column("loss") == reference.column("loss")
    assert run.column("gradNorm") == pytest.approx(reference.column("gradNorm"), rel=1e-6)
    assert run.weight_bytes == reference.weight_bytes


def workers_that_ran_every_step(lab):
    return sum(steps == STEPS for steps in Counter(note["pid"] for note in lab.notes("steps")).values())


@pytest.mark.parametrize("problem", ["Deep", "DeepUnderMuon", "DeepUnderAdafactor", "DeepUnderAdagrad"])
def test_resizes_in_place_give_the_bytes_of_an_unsharded_run(lab, unsharded, problem):
    if problem.endswith("Muon") and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    run = lab.run(script(problem), 10, 2, replicas=3, resize="3:4,11:1,13:3", **SHARDED)

    assert_same_bytes(run, unsharded(problem))
    assert run.column("worldSize") == [3] * 3 + [4] * 8 + [1] * 2 + [3] * 3
    assert workers_that_ran_every_step(lab) == 1
    assert "warning" not in run.text
    for step in range(1, STEPS + 1):
        held = [note["holds"] for note in lab.notes("steps") if note["step"] == step]
        assert Counter(index for own in held for index in own) == dict.fromkeys(range(10), min(2, len(held)))
        assert all(held) or step != 11, "the state has followed the joiner"


@pytest.mark.parametrize("reproducibility", ["Rounding", "Bitwise"])
def test_an_awkward_model_is_trained_and_evaluated_as_by_a_plain_loop(lab, reproducibility):
    awkward = script("Awkward", 45, scheduler="one_cycle", evaluate_at=[5])
    job = {"duration": {"epochs": 3}, "reproducibility": reproducibility, "sharding": "Optimizer"}
    lab.run(awkward, 11, 2, resize="2:3,9:0", **job)
    run = lab.run(awkward, 11, 2, replicas=4, **job)

    reference = plain_loop(awkward, batches_of(45, 11, epochs=3))
    assert_same_experiment(run, reference)
    torch.testing.assert_close(lab.extra_state()["ema"], reference.problem.state["ema"].state_dict(), rtol=0, atol=1e-9)
    assert len({note["loss"] for note in lab.notes("metrics")}) == 1


@pytest.mark.parametrize(
    "faults",
    [
        [mishap("SIGKILL", 6, "backward", 0), mishap("miss", 9, "decision", 1, 2)],
        [mishap("SIGKILL", 6, "decision", 1), mishap("miss", 9, "all weights", 2)],
        [mishap("SIGKILL", 6, "new weights", 0), mishap("miss", 9, "vote", 1)],
    ],
)
def test_a_worker_that_is_lost_anywhere_in_a_step_costs_no_step(lab, unsharded, faults):
    run = lab.run(script("Deep", mishaps=faults), 10, 2, **OF_FOUR)

    assert_same_bytes(run, unsharded("Deep"))
    assert workers_that_ran_every_step(lab) == 3
    assert "warning" not in run.text


def test_when_both_holders_are_lost_the_job_goes_back_and_says_so(lab, unsharded):
    faults = [mishap("SIGKILL", 7, "body", 0, 2, 3)]
    run = lab.run(script("Deep", mishaps=faults), 10, 2, checkpoint={"everySteps": 5}, **OF_FOUR)

    assert "were lost after step 7. The job goes back to its checkpoint of step 5" in run.text
    assert_same_bytes(run, unsharded("Deep"))


def test_a_flipped_bit_in_a_moment_or_in_a_weight_is_repaired(lab, unsharded):
    faults = [mishap("flip moment", 4, "body", 1), mishap("flip weight", 9, "body", 3)]
    run = lab.run(script("Deep", mishaps=faults), 10, 2, checkpoint={"everySteps": 3}, **OF_FOUR)

    assert "the optimizer's exp_avg of" in run.text
    assert "0.weight on worker 3 differs" in run.text
    assert_same_bytes(run, unsharded("Deep"))


@pytest.mark.parametrize(
    ("problem", "words"),
    [("Coupled", "does not go with NormalizedSGD"), ("CoupledByAHook", "update each parameter from its own gradient")],
)
def test_an_optimizer_that_needs_all_gradients_is_refused(lab, problem, words):
    assert words in lab.run(script(problem), 10, 2, replicas=4, expect=2, **SHARDED).text


def test_an_overflow_in_fp16_is_skipped_by_all_holders(new_lab):
    half = script("Half", run={"precision": "fp16"}, mishaps=[mishap("overflow", 4, "forward", 0)])
    run, reference = (new_lab().run(half, 10, 2, replicas=3, **job) for job in (SHARDED, BITWISE))

    assert [line.get("skipped") for line in run.log][3] == "overflow"
    assert run.weight_bytes == reference.weight_bytes


def test_a_job_that_is_shrunk_too_far_saves_and_waits(lab, unsharded):
    weights = 4 * 29_999
    run = lab.run(script("Deep", memory=int(3.6 * weights)), 10, 2, replicas=4, resize="5:2,6:4", **SHARDED)

    assert "With 2 in the job, a worker needs" in run.text
    assert run.column("worldSize") == [4] * STEPS
    assert "goes back" not in run.text
    assert_same_bytes(run, unsharded("Deep"))
