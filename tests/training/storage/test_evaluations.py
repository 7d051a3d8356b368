import json

import pytest
import safetensors.torch
import torch

from steadystep.training.state.evaluations import Evaluations
from support.command_line import steadystep
from support.recipes import STEPS, assert_same, plain_loop


def evaluations(run):
    lines = map(json.loads, (run.output / "evaluations.jsonl").read_text().splitlines())
    return [(line["step"], line["metrics"]) for line in lines]


def test_metrics_evaluations_and_the_best_checkpoint_outlive_the_main_worker(recipe_lab, tmp_path):
    reference = plain_loop("Recipe")
    worst = max((step for step in range(4, 8)), key=reference.held_out_losses.get)
    best = max(reference.held_out_losses, key=reference.held_out_losses.get)
    script = {"evaluates": True, "run": {"keep_best": ["loss", "max"]}}
    run = recipe_lab.train_roughly("Recipe", 3, script, kill=worst, checkpoint={"everySteps": 2, "keep": 2})

    assert_same(run, reference)
    for note in recipe_lab.notes("steps"):
        line = run.log[note["step"] - 1]
        assert (note["grad_norm"], note["metrics"]) == (line["gradNorm"], line["metrics"])
    assert [step for step, _ in evaluations(run)] == list(range(STEPS + 1))
    losses = {step: metrics["loss"] for step, metrics in evaluations(run)[1:]}
    assert losses == pytest.approx(reference.held_out_losses)
    assert evaluations(run)[-1][1]["last"] == pytest.approx(losses[STEPS])
    assert run.checkpoints == [best, 10, 12]
    assert steadystep("export", run.output, "--best", "-o", tmp_path / "best.safetensors").code == 0
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "best.safetensors"), reference.weights[best])


def test_a_best_step_in_which_the_main_worker_dies_is_saved_by_the_next(recipe_lab):
    losses = plain_loop("Recipe", steps=8).held_out_losses
    best = min(losses, key=losses.get)
    script = {"evaluates": True, "kill": best, "run": {"keep_best": ["loss", "min"]}}
    run = recipe_lab.train("Recipe", script=script, steps=8, replicas=2, checkpoint={"everySteps": 100, "keep": 1})

    assert run.checkpoints == sorted({best, 8})


def test_a_run_that_goes_back_has_each_evaluation_once(recipe_lab):
    run = recipe_lab.train(
        "Recipe", script={"evaluates": True, "kill": 5}, checkpoint={"everySteps": 3}, backoffLimit=1
    )

    assert [step for step, _ in evaluations(run)] == list(range(STEPS + 1))


def test_a_name_that_is_never_evaluated_is_told_of(recipe_lab, tmp_path):
    run = recipe_lab.train("Recipe", script={"evaluates": True, "run": {"keep_best": ["los", "min"]}})

    assert "keep_best names 'los', but run.evaluate in the loop has returned only error, loss, step" in run.text
    assert "keep_best" in steadystep("export", run.output, "--best", "-o", tmp_path / "best.safetensors").err


def test_the_scripts_own_file_of_that_name_is_left_alone(recipe_lab):
    recipe_lab.output.mkdir()
    (recipe_lab.output / "evaluations.jsonl").write_text("mine\n")
    run = recipe_lab.train("Recipe", script={"evaluates": True})

    assert (run.output / "evaluations.jsonl").read_text() == "mine\n"
    assert "is left as it is" in run.text


@pytest.mark.parametrize(("metrics", "words"), [({"a\nb": 1}, "printable"), ({"a": [1, 2, 3]}, "'a'"), ([1], "dict")])
def test_bad_metrics_are_named(recipe_lab, metrics, words):
    assert words in recipe_lab.train("Recipe", script={"bad_metrics": metrics}, expect=2).text


@pytest.mark.unit
def test_status_gets_a_bounded_number_of_finite_ones():
    found = Evaluations()
    found.add(1, {"loss": 1, "nan": float("nan"), "x" * 200: 1}, may_be_best=True)
    found.add(1, {"loss": 2} | {str(number): number for number in range(30)}, may_be_best=True)

    assert list(found.newest)[:3] == ["loss", "loss (2)", "0"]
    assert len(found.newest) <= 16
    assert len(json.loads(found.text)["metrics"]) == 34
