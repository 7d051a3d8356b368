from dataclasses import replace

import pytest

from steadystep.contract.messages import Exit, Notice, Report
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.capacity.demand import demand_of
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.objects.pods import Termination
from steadystep_operator.kube.policy.decision import decide
from steadystep_operator.kube.policy.events import events_between
from steadystep_operator.kube.policy.joiners import FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS
from support.observations import NOW, observe, pod, roster_of, saved, training

pytestmark = pytest.mark.unit

REFUSAL = Exit(code=2, message="the data differs.", turned_away=True)
REFUSED = Report(phase="forming", generation=1, exit=REFUSAL)
FORMING = Report(phase="forming", generation=1)


def served(seen):
    """With all the room that it asks for."""
    request = demand_of(seen, None).request
    return decide(seen, Grant(request.wanted, additions=("c",) * (request.wanted - len(request.held))))


def refuse(before=None, **changes):
    """p1 has been given a seat beside p0, and is turned away."""
    internal = replace(saved(before)["internal"] if before else InternalStatus(), roster=roster_of(2), ended=())
    return served(observe(pod(0), pod(1, "b"), **{"reports": {"p1": REFUSED}, "internal": internal, **changes}))


def later(before, **changes):
    reports = {"p0": training(generation=before.roster.number)}
    return observe(pod(0), **{"reports": reports, "replicas": 2, **saved(before), **changes})


@pytest.mark.parametrize("strategy", ["InPlace", "Relaunch"])
def test_the_job_trains_on_at_its_old_size_and_spends_no_retry(strategy):
    first = refuse(resizeStrategy=strategy, backoffLimit=0)
    assert (first.roster.members, [one.name for one in first.removals], first.launches) == (("p0",), ["p1"], ())

    seen = later(first, resizeStrategy=strategy, backoffLimit=0)
    status = served(seen).status
    assert (status.phase, status.reason, status.failures) == ("Running", "JoinerTurnedAway", 0)
    assert status.message.startswith("pod p1 on node b: the data differs.\nThe job keeps to 1 replica, and tries again")
    request = demand_of(seen, None).request
    assert (request.wanted, request.suspect) == (1, {"b"})


def test_the_kubelets_word_is_enough():
    gone = pod(1, endpoint=None, termination=Termination(REFUSAL), holds_room=False)
    decision = served(observe(pod(0), gone, reports={"p1": None}))
    assert (decision.status.reason, decision.status.failures, decision.launches) == ("JoinerTurnedAway", 0, ())


def test_there_is_one_event_even_behind_a_graver_reason():
    full = training(is_main=True, storage_problem=Notice(number=1, reason="CheckpointFailed", message="full"))
    for said, reason in ((training(), "JoinerTurnedAway"), (full, "CheckpointFailed")):
        first = refuse(reports={"p0": said, "p1": REFUSED})
        assert first.status.reason == reason
        assert [one.reason for one in events_between(JobStatus(), first.status)].count("JoinerTurnedAway") == 1
        assert "JoinerTurnedAway" not in [
            one.reason for one in events_between(first.status, served(later(first)).status)
        ]


def test_joiners_with_a_seat_get_their_turn_and_the_others_go():
    reports = {"p1": REFUSED, "p2": FORMING, "p3": Report()}
    first = served(observe(*map(pod, range(4)), reports=reports, internal=InternalStatus(roster=roster_of(3))))
    assert (first.roster.members, [one.name for one in first.removals]) == (("p0", "p2"), ["p1", "p3"])

    second = served(observe(pod(0), pod(2), reports={"p2": REFUSED}, replicas=4, now=NOW + 5, **saved(first)))
    record = saved(second)["internal"].turned_away
    assert (record.size, record.tries, record.retry_at) == (1, 1, NOW + FIRST_WAIT_SECONDS)


def test_it_tries_again_after_ever_longer_waits_and_an_edit_starts_those_over():
    decision, now, waits = None, NOW, []
    for _ in range(7):
        decision = refuse(decision, now=now)
        retry_at = saved(decision)["internal"].turned_away.retry_at
        waiting, retried = served(later(decision, now=retry_at - 1)), served(later(decision, now=retry_at))
        assert (waiting.launches, waiting.recheck_seconds, len(retried.launches)) == ((), 1, 1)
        waits, now = [*waits, retry_at - now], retry_at
    assert waits == [min(FIRST_WAIT_SECONDS * 2**n, LONGEST_WAIT_SECONDS) for n in range(7)]
    assert saved(refuse(decision, now=now, generation=2))["internal"].turned_away.retry_at == now + FIRST_WAIT_SECONDS


def test_an_edit_is_tried_at_once_and_a_joiner_that_agrees_ends_the_matter():
    retried = served(later(refuse(), generation=2))
    assert (len(retried.launches), retried.status.reason) == (1, None)
    internal = replace(saved(retried)["internal"], roster=roster_of(2))
    assert observe(pod(0), pod(1), reports={"p1": FORMING}, internal=internal, generation=2).internal.turned_away
    assert observe(pod(0), pod(1), internal=internal, generation=2).internal.turned_away is None


def test_a_job_that_has_lost_all_its_pods_starts_at_its_full_size():
    assert len(served(observe(replicas=2, **saved(refuse()))).launches) == 2


def test_a_joiner_that_the_minimum_needs_is_an_ordinary_failure():
    decision = refuse(minReplicas=2, replicas=4)
    assert (decision.status.reason, decision.status.failures) == ("BackOff", 1)
    assert len(served(later(decision, minReplicas=2, replicas=4, now=NOW + 1)).launches) == 1
    status = refuse(minReplicas=2, backoffLimit=0).status
    assert (status.phase, status.message) == ("Failed", "the data differs.")


def test_under_recreate_no_pod_can_claim_to_be_one():
    gone = pod(1, endpoint=None, termination=Termination(REFUSAL), holds_room=False)
    internal = observe(pod(0), gone, resizeStrategy="Recreate").internal
    assert (internal.turned_away, internal.failures.count) == (None, 1)


def test_without_a_claim_the_state_is_not_left_to_a_joiner_that_has_yet_to_prove_itself():
    seen = observe(pod(0), pod(1, "b"), reports={"p0": training(phase="broken"), "p1": FORMING})
    roster = decide(seen, Grant(1, releases=("a",), cause="move")).roster
    assert (roster.members, roster.halt) == (("p0", "p1"), False)
