"""A worker that is lost during an evaluation, on which the rest of the run depends."""

from pathlib import Path

import pytest

from support.training import Lab

SPEC = {"resizeStrategy": "Relaunch", "replicas": 2, "checkpoint": {"everySteps": 2}}


@pytest.fixture
def stock(tmp_path, python_with_frameworks):
    return Lab(tmp_path, python_with_frameworks, str(Path(__file__).with_name("stock_scripts.py")))


def test_lightnings_schedulers_by_epoch_and_on_a_plateau_miss_no_epoch(stock):
    script = {"name": "lightning_by_epoch", "lose_a_worker_evaluating": 6}
    run = stock.run(script, 8, 2, resize="9:1", duration={"epochs": 5}, **SPEC)

    assert (stock.folder / "notes/lost").exists()
    by_epoch = [0.1 * 0.9**done * 0.5 ** max(done - 1, 0) for done in range(5)]  # the first epoch stays the best
    assert run.column("lr") == pytest.approx([rate for rate in by_epoch for _ in range(3)])


def test_a_run_that_is_saved_in_the_middle_of_one_goes_on_in_training_mode(stock):
    script = {"name": "lightning_that_only_logs_its_validation", "lose_a_worker_evaluating": 3}
    run = stock.run(script, 8, 2, duration={"epochs": 2}, **SPEC)

    assert "resuming after step 3" in run.text
    assert len(run.log) == 6


def test_transformers_stops_early_at_the_same_step(stock):
    run = stock.run({"name": "classifier", "lose_a_worker_evaluating": 6}, 8, 2, duration={"steps": 40}, **SPEC)

    assert (stock.folder / "notes/lost").exists()
    assert [note["step"] for note in stock.notes("evaluated")][-2:] == [6, 9]
    assert len(run.log) == 9
