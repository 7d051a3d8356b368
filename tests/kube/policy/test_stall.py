import pytest

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.kube.policy.decision import decide
from steadystep_operator.kube.policy.stall import stall
from support.observations import NOW, observe, pod, saved, training
from support.scripted_agent import progress

pytestmark = pytest.mark.unit


def at(seconds, step, before=None):
    reports = {"p0": training(progress=progress(step))}
    return decide(observe(pod(0), reports=reports, now=NOW + seconds, **saved(before) if before else {}), Grant(1))


def test_ten_minutes_at_one_step_are_reported_until_the_next():
    first = at(0, step=7)
    assert first.recheck_seconds == 600
    assert at(599, 7, first).status.reason is None
    stalled = at(600, 7, first)
    assert (stalled.status.phase, stalled.status.reason) == ("Running", "NoProgress")
    assert "after step 7" in stalled.status.message
    assert at(601, 8, stalled).status.reason is None


def test_a_job_of_slow_steps_gets_five_of_its_slowest():
    slow = at(2001, 4, at(2000, 3, at(0, 1)))
    assert [at(2001 + wait, 4, slow).status.reason for wait in (4999, 5000)] == [None, "NoProgress"]


def test_the_clock_runs_only_while_a_pod_does():
    assert saved(decide(observe(now=NOW + 999, **saved(at(0, 7))), Grant(1)))["internal"].pace is None


def test_a_restarted_operator_first_waits_for_news():
    assert stall(observe(pod(0), reports={"p0": None}, now=NOW + 999, **saved(at(0, 7)))) is None


def test_going_back_restarts_the_clock_and_is_no_slow_step():
    back = at(500, 3, at(0, 7))
    assert [at(500 + wait, 3, back).status.reason for wait in (599, 600)] == [None, "NoProgress"]


def test_an_overdue_worker_says_more_than_the_clock_does():
    reports = {"p0": training(progress=progress(7), overdue="in load")}
    assert (
        decide(observe(pod(0), reports=reports, now=NOW + 999, **saved(at(0, 7))), Grant(1)).status.reason
        == "StepOverdue"
    )


def test_a_group_that_cannot_be_made_is_told_with_its_cause():
    reports = {"p0": training(cannot_connect="3 times."), "p1": training(cannot_connect="3 times: no route.")}
    status = decide(observe(pod(0), pod(1), reports=reports), Grant(2)).status

    assert (status.reason, status.message) == ("CannotConnect", "pod p1: 3 times: no route.")


def test_a_job_whose_state_does_not_fit_is_pending_and_says_what_it_lacks():
    reports = {"p0": training(does_not_fit="With 1 in the job, a worker needs more.")}
    status = decide(observe(pod(0), reports=reports), Grant(1)).status

    assert (status.phase, status.reason) == ("Pending", "StateDoesNotFit")
    assert status.message == "With 1 in the job, a worker needs more."
