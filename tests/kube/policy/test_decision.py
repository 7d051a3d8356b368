import random

import pytest

from steadystep.contract.messages import Exit, Report
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.policy.decision import decide
from steadystep_operator.kube.policy.observation import STARVING_SECONDS
from support.observations import NOW, ended, observe, pod, roster_of, saved, training

pytestmark = pytest.mark.unit


DONE = training(phase="finished", is_main=True, exit=Exit(code=0))
READY = Report(phase="ready")


def names(pods):
    return [one.name for one in pods]


def test_a_new_job_gets_a_pod_on_each_granted_node():
    decision = decide(observe(replicas=2), Grant(2, additions=("a", "b")))
    assert decision.launches == (Launch(0, "a", 2, 0), Launch(1, "b", 2, 1))
    assert (decision.status.phase, decision.roster.members) == ("Pending", ())


def test_a_joiner_is_seated_once_it_is_ready_and_the_roster_is_in_the_status_to_save():
    internal = InternalStatus(roster=roster_of(1))
    assert decide(observe(pod(0), pod(1), reports={"p1": Report()}, internal=internal), Grant(2)).roster == roster_of(1)

    decision = decide(observe(pod(0), pod(1), reports={"p1": READY}, internal=internal), Grant(2))
    assert decision.roster == roster_of(2, number=2, cause="scale")
    after = saved(decision)["internal"]
    assert (after.roster, after.regrouped_at, after.next_serial) == (decision.roster, NOW, 2)


@pytest.mark.parametrize(("given", "cause"), [(None, "scale"), ("preemption", "preemption"), ("move", "move")])
def test_a_released_pod_is_removed_only_after_it_has_left(given, cause):
    pods = pod(0), pod(1, "b")
    first = decide(observe(*pods), Grant(1, releases=("b",), cause=given))
    assert (first.roster.members, first.roster.leavers, first.roster.cause) == (("p0",), ("p1",), cause)
    assert first.removals == ()

    reports = {"p0": training(generation=2), "p1": training(phase="left", exit=Exit(code=0))}
    assert names(decide(observe(*pods, reports=reports, **saved(first)), Grant(1)).removals) == ["p1"]


def test_without_a_claim_the_last_pod_with_the_state_is_not_released():
    grant = Grant(0, releases=("a",), cause="preemption")
    assert decide(observe(pod(0)), grant).roster == roster_of(1)
    assert decide(observe(pod(0), checkpoint={"claimName": "runs"}), grant).roster.halt


def test_a_failed_pod_is_replaced_under_a_new_name_after_the_backoff():
    grant = Grant(1, additions=("a",))
    first = decide(observe(ended(0, 1)), grant)
    assert (names(first.removals), first.launches, first.recheck_seconds) == (["p0"], (), 1)
    assert decide(observe(now=NOW + 1, **saved(first)), grant).launches == (Launch(1, "a", 1, 0),)


def test_success_keeps_the_pod_that_finished_and_removes_one_that_never_joined():
    seen = observe(pod(0), pod(1), reports={"p0": DONE, "p1": READY}, internal=InternalStatus(roster=roster_of(1)))
    decision = decide(seen, Grant(2))
    assert (decision.status.phase, names(decision.removals)) == ("Succeeded", ["p1"])
    assert (decision.roster, decision.launches, decision.recheck_seconds) == (None, (), None)


def test_a_job_out_of_retries_fails_unless_it_has_finished_training():
    assert decide(observe(pod(0), ended(1, 1), backoffLimit=0), Grant(2)).status.phase == "Failed"
    concluding = observe(pod(0), ended(1, 1), reports={"p0": training(phase="finished")}, backoffLimit=0)
    assert decide(concluding, Grant(2)).status.phase == "Running"


def test_the_time_below_the_minimum_is_kept():
    waiting = decide(observe(), Grant(0, shortfall="no room"))
    assert (saved(waiting)["internal"].waiting_since, waiting.recheck_seconds) == (NOW, STARVING_SECONDS)
    served = saved(decide(observe(now=NOW + 7, **saved(waiting)), Grant(1, additions=("a",))))["internal"]
    assert (served.waiting_since, served.waited_seconds) == (None, 7)


@pytest.mark.parametrize("strategy", ["InPlace", "Recreate"])
def test_whatever_is_seen_no_name_is_used_twice_and_nothing_is_made_beyond_the_grant(strategy):
    for draw in map(random.Random, range(300)):
        pods = [
            draw.choice([pod(n), pod(n), pod(n, deadline=NOW + 9), ended(n, draw.choice([0, 1, 137]), NOW - 9)])
            for n in range(draw.randint(0, 4))
        ]
        reports = {one.name: draw.choice([training(), training(), READY, None, DONE]) for one in pods}
        internal = InternalStatus(roster=roster_of(draw.randint(0, len(pods))), next_serial=len(pods))
        seen = observe(*pods, reports=reports, internal=internal, replicas=draw.randint(0, 4), resizeStrategy=strategy)
        size, held = draw.randint(0, seen.group.wanted), len(seen.group.kept)
        grant = Grant(size, additions=("a",) * (size - held), releases=("a",) * (held - size))

        decision = decide(seen, grant)
        serials = [launch.serial for launch in decision.launches]
        assert serials == list(range(len(pods), len(pods) + len(serials)))
        assert len(serials) <= len(grant.additions)
        assert not any(one.terminating for one in decision.removals)
        assert saved(decision)["internal"].roster.number - internal.roster.number in (0, 1)
        assert saved(decision)["status"] == decision.status, "or it would be written again and again"
