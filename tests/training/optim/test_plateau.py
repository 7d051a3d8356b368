import pytest

from support.recipes import assert_same, plain_loop
from support.training import script

RATE = {"schedule": "Constant", "peak": 0.1}


def test_a_plateau_scheduler_in_state_sets_the_rate_at_any_size(recipe_lab):
    run = recipe_lab.train_roughly("Plateau")

    assert len(set(run.column("lr"))) > 2
    assert_same(run, plain_loop("Plateau"))


@pytest.mark.parametrize(("recipe", "steps"), [("Plateau", 0), ("UnsavedPlateau", 1)])
def test_it_is_refused_beside_the_jobs_rate(recipe_lab, recipe, steps):
    run = recipe_lab.train(recipe, learningRate=RATE, expect=2)

    assert "spec.learningRate" in run.text
    assert "ReduceLROnPlateau" in run.text
    assert len(run.log) == steps


def test_one_that_is_not_in_state_is_told_of(recipe_lab):
    assert recipe_lab.train("UnsavedPlateau").text.count("ReduceLROnPlateau is not in `state`") == 1


def test_a_rate_set_by_hand_beside_the_jobs_is_told_of(lab):
    run = lab.run(script(set_in_loop={"2": {"lr": 0.5}}), 8, duration={"steps": 4}, learningRate=RATE)

    assert run.column("lr") == [0.1, 0.1, 0.5, 0.1]
    assert "spec.learningRate sets it again" in run.text
