import pytest

from support.training import assert_same_experiment, batches_of, cosine, plain_loop, script


def rates_after_steps(lab):
    return {note["step"]: note["next_rates"] for note in lab.notes("steps")}


def test_a_cosine_ends_with_the_run_on_four_workers_that_accumulate(lab):
    run = lab.run(
        script(), 8, 1, duration={"steps": 100}, learningRate={"schedule": "Cosine", "peak": 0.02}, replicas=4
    )

    after = rates_after_steps(lab)
    assert (after[50], after[100]) == ([pytest.approx(0.01)], [0])
    assert run.column("lr") == sorted(run.column("lr"), reverse=True)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_step_scheduler_counts_steps_of_the_job(lab, workers):
    run = lab.run_without_agent(script(scheduler="halving"), workers, global_batch_size=8, steps=12)

    assert run.column("lr") == [0.1] * 10 + [0.05] * 2


def test_a_linear_decay_goes_on_through_a_shrink(lab):
    rate = {"schedule": "Linear", "peak": 1e-3}
    run = lab.run(script(), 8, duration={"steps": 100}, learningRate=rate, replicas=4, resize="40:2")

    assert run.log[40]["lr"] == pytest.approx(6e-4)
    assert run.column("worldSize")[40:] == [2] * 60


@pytest.mark.parametrize("scheduler", ["cosine", "chained", "numpy_lambda"])
def test_the_optimizer_itself_has_the_right_rate_after_a_resume(lab, scheduler):
    own = script("UnitGradient", scheduler=scheduler)
    lab.run(own, 8, duration={"steps": 100}, resize="50:0")
    run = lab.run(own, 8, duration={"steps": 100}, replicas=2)

    assert_same_experiment(run, plain_loop(own, batches_of(50, 8, steps=100)))
    if scheduler == "cosine":
        assert run.log[50]["lr"] == pytest.approx(run.log[0]["lr"] / 2)


def test_parameter_groups_keep_their_ratio(lab):
    rate = {"schedule": "Cosine", "peak": 0.02, "warmupFraction": 0.25}
    run = lab.run(script("Awkward"), 8, duration={"steps": 10}, learningRate=rate, resize="4:2")

    assert_same_experiment(run, plain_loop(script("Awkward"), batches_of(50, 8, steps=10), cosine(0.02, 10, 3)))
    assert rates_after_steps(lab)[3] == pytest.approx([0.02, 0.005])


def test_a_schedule_in_the_job_and_in_the_script_is_an_error(lab):
    rate = {"schedule": "Constant", "peak": 1}
    run = lab.run(script(scheduler="cosine"), 8, duration={"steps": 5}, learningRate=rate, backoffLimit=6, expect=2)

    assert "spec.learningRate and the script passes a scheduler" in run.text
    assert "Traceback" not in run.text
    assert "retry" not in run.text


def test_another_micro_size_on_resume_keeps_the_length(lab):
    lab.run(script(samples=96), 8, 2, duration={"epochs": 1}, resize="5:0")
    run = lab.run(script(samples=96), 8, 8, duration={"epochs": 1})

    assert len(run.log) == 12
    assert_same_experiment(run, plain_loop(script(samples=96), batches_of(96, 8, epochs=1)))


@pytest.mark.parametrize(("drop_last", "epoch"), [(False, [64] * 15 + [41]), (True, [64] * 15)])
def test_an_epoch_ends_on_a_short_step_unless_it_is_dropped(lab, drop_last, epoch):
    run = lab.run_without_agent(script(samples=1001), 2, global_batch_size=64, epochs=3, drop_last=drop_last)

    assert run.column("samples") == epoch * 3
    assert run.column("epoch") == [number for number in (1, 2, 3) for _ in epoch]


def test_dropping_every_sample_is_refused(lab):
    run = lab.run(script(samples=3), 64, duration={"epochs": 3}, dropLast=True, expect=2)

    assert "spec.batch.dropLast" in run.text


def test_the_job_wins_over_the_script_with_one_warning(lab):
    run = lab.run(script(run={"global_batch_size": 4, "epochs": 9}), 8, duration={"steps": 4}, replicas=2, resize="2:3")

    assert run.column("samples") == [8] * 4
    assert run.text.count("global_batch_size=4 (the job has 8)") == 1
