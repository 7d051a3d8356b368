import pytest

from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

JOB = {"duration": {"steps": 12}}


@pytest.mark.parametrize(
    ("problem", "joiner", "words"),
    [
        ("Annealed", {}, "the loss differs on the same data"),
        ("Regression", {"problem": "Detached"}, "the loss's gradient differs on the same data"),
        ("Augmented", {"other_data": True}, "the data differs"),
        ("Regression", {"samples": 51}, "datasets differ: worker 0 has 50 samples"),
    ],
    ids=["a plain variable", "other code", "other data", "another length"],
)
def test_a_joiner_that_differs_is_turned_away_and_the_job_trains_on(lab, problem, joiner, words):
    run = lab.run(script(problem, on_rank={"1": joiner}), 8, resize="4:2", **JOB)

    assert words in run.text
    assert run.column("worldSize") == [1] * 12
    assert "retry" not in run.text
    assert "Traceback" not in run.text
    if problem != "Augmented":
        assert_same_experiment(run, plain_loop(script(problem), batches_of(50, 8, steps=12)))


def test_a_sample_whose_loss_is_nan_does_not_blind_the_probe(lab):
    run = lab.run(script("AnnealedAndPoisoned"), 8, resize="4:2", **JOB)

    assert run.column("worldSize") == [1] * 12
    assert "Succeeded after 12 steps, 2 of them skipped as not finite" in run.text


@pytest.mark.parametrize("resize", ["4:2", "4:2,8:1"])
def test_a_joiner_whose_variable_goes_wrong_later_fails_the_job(lab, resize):
    run = lab.run(script("SwitchedOnLate"), 8, resize=resize, expect=2, duration={"steps": 9})

    assert "All agreed when they joined" in run.text
    assert not (run.output / "model.pt").exists()


def test_a_variable_that_only_one_worker_changes_is_told_once(lab):
    uneven = script("SwitchedOnLate", on_rank={"1": {"problem": "Regression"}})
    run = lab.run(uneven, 8, replicas=2, checkpoint={"everySteps": 4}, **JOB)

    assert run.text.count("after step 8: the loss differs") == run.text.count("steadystep: warning") == 1


def test_going_back_is_refused_if_a_plain_variable_stays_ahead(lab):
    flipped = script("Annealed", mishaps=[mishap("flip weight", 3, "body", 1)])
    run = lab.run(flipped, 8, replicas=2, expect=2, **JOB)

    assert "has gone back to step 0, but the script has not" in run.text
    assert "no whole checkpoint" not in run.text


def test_under_warn_it_joins_even_so(lab):
    run = lab.run(script("Annealed", run={"verification": "Warn"}), 8, resize="4:2", **JOB)

    assert run.text.count("It joins even so") == 1
    assert run.column("worldSize")[-1] == 2


def test_a_script_with_a_generator_of_its_own_gets_one_warning_and_keeps_working(lab):
    run = lab.run(script("OwnGenerator"), 8, resize="3:2,6:3,9:2", **JOB)

    assert run.text.count("steadystep: warning") == run.text.count("a random generator of its own") == 1
    assert run.column("worldSize") == [1] * 3 + [2] * 3 + [3] * 3 + [2] * 3


@pytest.mark.parametrize(("problem", "warnings"), [("Annealed", 1), ("Awkward", 0)])
def test_a_resume_that_computes_something_else_warns(lab, problem, warnings):
    lab.run(script(problem), 8, resize="4:0", **JOB)
    run = lab.run(script(problem), 8, replicas=2, **JOB)

    assert run.text.count("does not compute what it did when step 4 was saved: the loss differs") == warnings
    assert len(run.log) == 12


def test_so_does_an_extension(lab):
    lab.run(script("Annealed"), 8, **(JOB | {"duration": {"steps": 4}}))
    assert "does not compute what it did when step 4 was saved" in lab.run(script("Annealed"), 8, **JOB).text


def test_so_does_a_relaunch(lab):
    run = lab.run(script("Annealed"), 8, resize="4:2", resizeStrategy="Relaunch", **JOB)
    assert run.text.count("does not compute what it did when step 4 was saved") == 1


@pytest.mark.parametrize(("reproducibility", "warnings"), [("Rounding", 1), ("Bitwise", 0)])
def test_a_loss_that_depends_on_the_split_is_told_once_with_the_remedy(lab, reproducibility, warnings):
    run = lab.run(script("InBatchNegatives"), 8, 4, replicas=2, resize="4:3", reproducibility=reproducibility, **JOB)
    assert run.text.count("in-batch negatives, give run.train an `encode`") == warnings


def test_the_checks_leave_no_trace(new_lab):
    labs = {verification: new_lab() for verification in ("Enforce", "Disabled")}
    checked, unchecked = (
        lab.run(script("Counting", 48, run={"verification": verification}), 8, checkpoint={"everySteps": 2}, **JOB)
        for verification, lab in labs.items()
    )

    assert len(labs["Enforce"].notes("probes")) > 6
    assert checked.weight_bytes == unchecked.weight_bytes
    assert labs["Enforce"].extra_state() == {"count": {"value": 12}}
