from collections import Counter

import psutil
import pytest

from support.jobs import finish, read_log, wait_until
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

# A resize at the end keeps the job from finishing before a replacement has joined.
JOB = {"duration": {"steps": 30}, "replicas": 3, "resize": "28:3"}


def assert_undisturbed(run, problem="Regression"):
    assert_same_experiment(run, plain_loop(script(problem), batches_of(50, 8, steps=30)))


def workers_that_ran_every_step(lab):
    return sum(steps == 30 for steps in Counter(note["pid"] for note in lab.notes("steps")).values())


@pytest.mark.parametrize("reproducibility", ["Rounding", "Bitwise"])
@pytest.mark.parametrize(("place", "rank"), [("backward", 0), ("vote", 0), ("body", 1), ("evaluate", 2)])
def test_the_others_go_on_in_place_when_a_worker_is_killed(lab, place, rank, reproducibility):
    killed = script("Awkward", evaluate_at=[9], mishaps=[mishap("SIGKILL", 9, place, rank)])
    run = lab.run(killed, 8, 2, reproducibility=reproducibility, **JOB)

    assert_undisturbed(run, "Awkward")
    assert workers_that_ran_every_step(lab) == 2
    assert run.column("worldSize")[-1] == 3
    assert len({note["loss"] for note in lab.notes("metrics")}) == 1


@pytest.mark.parametrize("ranks", [(0,), (1, 2), (0, 1, 2)])
def test_a_step_that_only_some_saw_decided_is_applied_once_by_all(lab, ranks):
    missed = script("Awkward", evaluate_at=[9], mishaps=[mishap("miss", 9, "vote", *ranks)])
    run = lab.run(missed, 8, **JOB)

    assert_undisturbed(run, "Awkward")
    assert workers_that_ran_every_step(lab) == 3
    assert len(lab.notes("metrics")) == 3


def test_a_redone_step_counts_once_in_the_running_statistics(new_lab):
    job = {"reproducibility": "Bitwise", **JOB}
    faults = [mishap("SIGKILL", 5, "backward", 1), mishap("miss", 9, "vote", 0)]

    disturbed = new_lab().run(script("Noisy", mishaps=faults), 8, 4, **job)

    assert disturbed.weight_bytes == new_lab().run(script("Noisy"), 8, 4, **job).weight_bytes


@pytest.mark.parametrize("call", ["mkdir", "fsync"])
def test_a_new_main_worker_outlives_a_full_disk_and_completes_the_log(lab, call):
    full = script(no_space={"in": call, "steps": [9, 15]}, mishaps=[mishap("SIGKILL", 9, "backward", 0)])
    run = lab.run(full, 8, **JOB)

    assert "The step log cannot be written" in run.text
    assert_undisturbed(run)
    assert workers_that_ran_every_step(lab) == 2


def test_the_log_has_no_gap_after_a_disk_was_full_for_many_steps(lab):
    full = script(no_space={"in": "mkdir", "steps": [9, 580]})
    run = lab.run(full, 8, duration={"steps": 600}, replicas=2, resize="9:1")

    assert "The step log cannot be written" in run.text
    assert_same_experiment(run, plain_loop(full, batches_of(50, 8, steps=600)))


@pytest.mark.usefixtures("short_timeouts")
def test_a_frozen_worker_is_replaced(lab):
    run = lab.run(script(mishaps=[mishap("SIGSTOP", 9, "backward", 0)]), 8, **JOB)

    assert_undisturbed(run)
    assert workers_that_ran_every_step(lab) == 2


def test_a_worker_that_is_told_to_stop_finishes_its_step(lab):
    stopped = script(mishaps=[mishap("SIGTERM", 9, "forward", 0)], run={"loader_workers": 2})
    run = lab.run({**stopped, "replacements_wait_for_step": 10}, 8, **JOB)

    assert_undisturbed(run)
    assert run.column("worldSize")[:10] == [3] * 9 + [2]
    assert sum(len(note["batch"]) for note in lab.notes("passes")) == sum(run.column("samples")), "no step is redone"
    assert "3 -> 2 workers (drain)" in run.text


def test_when_all_are_told_to_stop_the_job_resumes_from_that_step(lab):
    run = lab.run(script(mishaps=[mishap("SIGTERM", 9, "forward", 0, 1, 2)]), 8, **JOB)

    assert "resuming after step 9" in run.text
    assert_undisturbed(run)


def test_survivors_below_the_minimum_wait_with_their_state(lab):
    run = lab.run(script(mishaps=[mishap("SIGKILL", 9, "body", 0, 1)]), 8, minReplicas=3, **JOB)

    assert_undisturbed(run)
    assert run.column("worldSize") == [3] * 30
    assert workers_that_ran_every_step(lab) == 1


def test_a_script_that_raises_on_one_worker_costs_one_retry_and_no_step(lab):
    run = lab.run(script(mishaps=[mishap("raise", 9, "forward", 1)]), 8, backoffLimit=1, **JOB)

    assert_undisturbed(run)
    assert run.text.count("Traceback") == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_during_a_state_transfer(lab, rank):
    killed = script("Middling", mishaps=[mishap("SIGKILL", 10, "transfer", rank)])
    run = lab.run(killed, 8, duration={"steps": 30}, replicas=2, resize="9:3,28:3")

    assert list(lab.folder.glob("notes/mishap-*"))
    assert_undisturbed(run, "Middling")
    assert workers_that_ran_every_step(lab) == 1


@pytest.mark.usefixtures("short_timeouts")
def test_a_removed_worker_that_comes_back_can_neither_join_nor_write(lab):
    waits = [mishap("wait for the test", 9, "body", 0)]
    process = lab.start(script(mishaps=waits), 8, checkpoint={"everySteps": 1, "keep": 30}, **JOB)
    pid = wait_until(lambda: next((n["pid"] for n in lab.notes("steps") if n["step"] == 9 and n["is_main"]), None))
    member = next(note["member"] for note in lab.notes("started") if note["pid"] == pid)
    agents = psutil.Process(process.pid).children()
    agent = next(agent for agent in agents if agent.environ()["STEADYSTEP_INTERNAL_MEMBER"] == member)

    agent.suspend()  # the coordinator hears nothing of this replica any more, and it hears nothing either
    wait_until(lambda: len(read_log(lab.output)) > 9)
    lab.go_on()
    run = finish(process, lab.output)

    assert_undisturbed(run)
    assert max(note["step"] for note in lab.notes("steps") if note["pid"] == pid) == 9
    assert run.checkpoints[-21:] == list(range(10, 31))


def test_a_volume_that_is_not_shared_is_reported_before_training(lab, tmp_path):
    run = lab.run(script(on_rank={"1": {"output": str(tmp_path / "private")}}), 8, duration={"steps": 3}, replicas=2)

    assert run.text.index("1 of 2 workers cannot see") < run.text.index("step ")
