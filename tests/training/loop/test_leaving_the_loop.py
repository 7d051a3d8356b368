import psutil
import torch

from support.jobs import finish, wait_until
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

TEN_STEPS = {"duration": {"steps": 10}, "replicas": 2}


def test_break_on_every_worker_saves_and_succeeds(lab):
    run = lab.run(script(mishaps=[mishap("break", 4, "body", 0, 1)]), 8, **TEN_STEPS)

    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=4)))
    assert [note["saved"] for note in lab.notes("after")] == [True, True]
    assert run.checkpoints == [4]
    assert (run.output / "completed.json").exists()


def test_a_break_under_a_progress_bar_completes_the_run_before_the_code_below(lab):
    run = lab.run(script(wrapper="bar", mishaps=[mishap("break", 4, "body", 0, 1)]), 8, **TEN_STEPS)

    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=4)))
    assert [note["saved"] for note in lab.notes("after")] == [True, True]


def test_a_script_that_ends_with_its_loop_still_open_exits_and_completes_nothing(lab):
    held = script(wrapper="held", mishaps=[mishap("break", 4, "body", 0, 1)])
    run = lab.run(held, 8, backoffLimit=0, expect=1, **TEN_STEPS)

    assert "the run is not complete" in run.text
    assert not (run.output / "completed.json").exists()


def test_break_on_some_workers_fails_and_says_why(lab):
    run = lab.run(script(mishaps=[mishap("break", 4, "body", 1)]), 8, backoffLimit=6, expect=2, **TEN_STEPS)

    assert "worker 1 left the loop with break" in run.text
    assert not (run.output / "model.pt").exists()
    assert not (run.output / "completed.json").exists()


def test_stop_on_every_worker_completes_the_run_and_on_some_fails_it(new_lab):
    run = new_lab().run(script(mishaps=[mishap("stop", 4, "body", 0, 1)]), 8, **TEN_STEPS)
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=4)))

    refused = new_lab().run(script(mishaps=[mishap("stop", 4, "body", 1)]), 8, expect=2, **TEN_STEPS)
    assert "worker 1 called stop" in refused.text


def test_an_error_in_a_generator_around_the_loop_fails_the_job(lab):
    run = lab.run(script(wrapper="failing"), 8, backoffLimit=1, expect=1, **TEN_STEPS)

    assert run.text.rstrip().endswith("ConnectionError: the tracker is down")
    assert not (run.output / "completed.json").exists()


def test_an_exception_in_one_workers_body_costs_a_retry_and_no_step(lab):
    raising = script(mishaps=[mishap("raise", 4, "body", 0)])
    run = lab.run(raising, 8, backoffLimit=1, **TEN_STEPS)

    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=10)))
    assert [note["step"] for note in lab.notes("steps") if note["rank"] == 1][:10] == list(range(1, 11))


def test_a_body_that_was_cut_short_on_all_workers_is_run_again(lab):
    raising = script("Awkward", mishaps=[mishap("raise", 4, "before the body", 0, 1)])
    run = lab.run(raising, 8, backoffLimit=1, checkpoint={"everySteps": 3}, **TEN_STEPS)

    assert "resuming after step 3" in run.text
    reference = plain_loop(raising, batches_of(50, 8, steps=10)).problem.state["ema"].state_dict()
    torch.testing.assert_close(lab.extra_state()["ema"], reference, rtol=0, atol=1e-9)


def test_a_complete_run_loads_its_state_and_runs_no_step(lab):
    first = lab.run(script("Awkward"), 8, **TEN_STEPS)
    log, ema = first.log, lab.extra_state()["ema"]
    again = lab.run(script("Awkward"), 8, **TEN_STEPS)

    assert again.log == log
    assert len(lab.notes("steps")) == 20
    assert len(lab.notes("after")) == 4
    assert lab.extra_state()["ema"]["head.weight"].equal(ema["head.weight"])


def test_an_exception_in_the_body_is_not_a_break(lab):
    run = lab.run(
        script(mishaps=[mishap("raise", 4, "body", 0, 1, always=True)]), 8, backoffLimit=1, expect=1, **TEN_STEPS
    )

    assert not (run.output / "completed.json").exists()
    assert run.text.count("retry 1 of 1") == 1
    assert run.text.rstrip().endswith("ZeroDivisionError: the script's own fault")


def test_a_peer_that_raises_below_the_loop_does_not_cut_the_main_worker_short(lab):
    mishaps = [mishap("wait for the test", 11, "below the loop", 0), mishap("raise", 11, "below the loop", 1)]
    process = lab.start(script(mishaps=mishaps), 8, backoffLimit=0, **TEN_STEPS)
    assert any("ZeroDivisionError" in line for line in process.stdout)
    (peer,) = (note["pid"] for note in lab.notes("started") if note["rank"] == 1)
    wait_until(lambda: not psutil.pid_exists(peer))
    lab.go_on()

    finish(process, lab.output)
    assert [note["is_main"] for note in lab.notes("after")] == [True]


def test_exiting_with_0_in_the_middle_is_not_a_success(lab):
    exiting = script(mishaps=[mishap("exit", 4, "body", 0, 1)])
    run = lab.run(exiting, 8, backoffLimit=1, checkpoint={"everySteps": 3}, **TEN_STEPS)

    assert "resuming after step 3" in run.text
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=10)))


def test_sigterm_without_an_agent_saves_the_step(lab):
    stopped = script(mishaps=[mishap("SIGTERM", 4, "forward", 1)])
    assert lab.run_without_agent(stopped, 2, global_batch_size=8, steps=10, expect=143).checkpoints == [4]

    run = lab.run_without_agent(script(), 3, global_batch_size=8, steps=10)
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=10)))


def test_without_an_agent_a_survivor_ends_the_loops_body_before_it_saves(lab):
    killed = script(evaluate_at=[4], mishaps=[mishap("SIGKILL", 4, "evaluate", 1)])
    run = lab.run_without_agent(killed, 2, global_batch_size=8, steps=10, expect=None)

    assert [(note["rank"], note["step"]) for note in lab.notes("metrics")] == [(0, 4)]
    assert (run.checkpoints, len(run.log)) == ([4], 4)
    assert "GroupBroken" in run.text
