import signal
from collections import Counter

import psutil
import pytest

from steadystep.contract import env
from steadystep.contract.timeouts import Timeouts
from support.jobs import finish, wait_until
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

JOB = {"duration": {"steps": 30}, "replicas": 3, "resize": "28:3"}


def assert_undisturbed(run):
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=30)))


@pytest.fixture
def quickly_overdue(monkeypatch):
    monkeypatch.setenv(env.TIMEOUTS, Timeouts(heartbeat=0.25, step=3).model_dump_json())


@pytest.mark.usefixtures("quickly_overdue")
@pytest.mark.parametrize(("place", "rank"), [("forward", 0), ("backward", 2)])
def test_a_worker_that_is_stuck_shows_where_and_is_replaced(lab, place, rank):
    run = lab.run(script(mishaps=[mishap("hang", 9, place, rank)]), 8, **JOB)

    assert f"Worker {rank} is" in run.text
    assert "s into step 9, in mishap (" in run.text
    assert "most recent call first" in run.text
    assert_undisturbed(run)
    assert sorted(Counter(note["pid"] for note in lab.notes("steps")).values())[-2:] == [30, 30]


@pytest.mark.usefixtures("quickly_overdue")
def test_a_slow_body_is_legal_and_so_is_a_step_that_is_slow_for_all(lab):
    waits = [mishap("wait for the test", 9, "forward", 0, 1, 2), mishap("sleep", 12, "body", 0)]
    process = lab.start(script(mishaps=waits, seconds_asleep=4), 8, **JOB)
    assert any("s into step 9" in line for line in process.stdout)
    lab.go_on()

    assert_undisturbed(finish(process, lab.output))
    assert len(lab.notes("started")) == 3


@pytest.mark.usefixtures("short_timeouts")
def test_the_jobs_own_limit_ends_even_a_lone_worker_which_saves_first(lab):
    run = lab.run(script(mishaps=[mishap("hang", 9, "forward", 0)]), 8, duration={"steps": 30}, stepTimeoutSeconds=1)

    assert "resuming after step 8" in run.text
    assert_undisturbed(run)


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM"])
def test_a_stop_saves_what_the_healthy_workers_hold(lab, how):
    process = lab.start(script(mishaps=[mishap("hang", 9, "forward", 0)]), 8, duration={"steps": 30}, replicas=2)
    wait_until(lambda: list(lab.folder.glob("notes/mishap-*")))
    for agent in psutil.Process(process.pid).children() if how == "SIGTERM" else ():
        agent.terminate()
    process.send_signal(signal.SIGINT)

    run = finish(process, lab.output, expect=None)
    assert run.checkpoints[-1] == len(run.log) >= 8, run.text


def test_ctrl_c_without_an_agent_saves_the_step(lab):
    interrupted = script(mishaps=[mishap("SIGINT", 4, "forward", 0)])
    run = lab.run_without_agent(interrupted, global_batch_size=8, steps=10, expect=None)

    assert run.checkpoints == [4]
    assert "KeyboardInterrupt" in run.text
