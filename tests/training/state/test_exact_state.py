"""State reaches a joiner and a resume exactly, and by name."""

import pytest
import torch

from support.training import assert_same_experiment, batches_of, plain_loop, script

JOB = {"duration": {"steps": 12}}


@pytest.mark.parametrize("problem", ["InAnyOrder", "OutsideTheStateDict"])
def test_through_resizes_and_a_pause(lab, problem):
    first = lab.run(script(problem), 8, 4, resize="4:3,6:2,8:0", **JOB)
    run = lab.run(script(problem), 8, 4, replicas=2, **JOB)

    assert_same_experiment(run, plain_loop(script(problem), batches_of(50, 8, steps=12)))
    assert run.column("worldSize")[4] == 3
    assert "steadystep: warning" not in first.text + run.text


def test_an_optimizers_state_keeps_its_own_types(new_lab):
    job, problem, moved = {**JOB, "reproducibility": "Bitwise"}, script("WithMasterWeights"), new_lab()
    fixed = new_lab().run(problem, 8, 4, **job)
    moved.run(problem, 8, 4, resize="4:2,8:0", **job)
    run = moved.run(problem, 8, 4, **job)

    def masters(run):
        state = torch.load(run.output / "checkpoints/step-00000012/state.pt", weights_only=True)
        return state["parts"]["optimizer"]["state"][0]["master"]

    torch.testing.assert_close(masters(run), masters(fixed), rtol=0, atol=0)
    assert masters(run).dtype == torch.float64


def test_pruning_in_the_body_stops_the_job_at_that_step_with_its_checkpoints_usable(lab):
    stopped = lab.run(script("Pruned"), 8, checkpoint={"everySteps": 1}, backoffLimit=6, expect=2, **JOB)

    assert "0.weight, 0.weight_mask, 0.weight_orig came, went or was replaced" in stopped.text
    assert (len(stopped.log), stopped.checkpoints[-1]) == (5, 4)
    assert_same_experiment(lab.run(script(), 8, **JOB), plain_loop(script(), batches_of(50, 8, steps=12)))
