import pytest

from steadystep.contract.messages import Exit
from steadystep_operator.allocation.snapshot import Node
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.objects.jobs import InternalStatus, Setback
from steadystep_operator.kube.objects.nodes import StoredNode
from steadystep_operator.kube.objects.pods import Termination
from steadystep_operator.kube.policy.failure_policy import SETBACK_SECONDS, is_misplaced
from steadystep_operator.kube.policy.placement.waits import REFUSED_SECONDS
from support.observations import NOW, ended, observe, pod, training

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("one", "report", "count"),
    [
        (ended(0, 1), training(), 1),
        (pod(0), training(exit=Exit(code=1)), 1),
        (ended(0, 0), training(), 1),
        (ended(0, 137, out_of_memory=True), training(), 1),
        (ended(0, 0), training(phase="finished"), 0),
        (ended(0, 137), training(), 0),
        (ended(0, 1, disrupted=True), training(), 0),
        (ended(0, 1, deadline=NOW), training(), 0),
        (ended(0, 1), training(stopping=True), 0),
    ],
    ids=["raised", "reported", "left early", "memory", "finished", "killed", "evicted", "deleted", "told to stop"],
)
def test_which_exits_spend_a_retry_and_each_only_once(one, report, count):
    internal = observe(one, reports={"p0": report}).internal
    assert (internal.failures.count, internal.ended) == (count, ("p0",))
    assert observe(one, reports={"p0": report}, internal=internal, now=NOW + 999).internal == internal


def test_pods_that_fail_together_are_one_failure_in_the_words_of_the_first():
    failures = observe(ended(0, 1, NOW - 1), ended(1, 1, NOW - 2), ended(2, 1, NOW)).internal.failures
    assert (failures.count, failures.message) == (1, "p1 ended")


def test_a_kill_is_charged_later_if_the_kubelet_says_that_memory_was_the_cause():
    first = observe(pod(0), reports={"p0": training(exit=Exit(code=-9))}).internal
    assert (first.failures.count, first.blamed) == (0, ("p0",))
    second = observe(ended(0, 137, out_of_memory=True), internal=first).internal
    assert (second.failures.count, second.out_of_memory, second.blamed) == (1, True, ())


def test_a_pod_that_has_gone_is_forgotten_and_its_failure_is_not():
    internal = observe(internal=observe(ended(0, 1)).internal).internal
    assert (internal.failures.count, internal.ended, internal.blamed) == (1, (), ())


def test_a_node_whose_agent_is_silent_is_kept_off_for_a_while():
    internal = observe(pod(0, "a"), pod(1, "b"), silent={"p1"}).internal
    assert {node: setback.reason for node, setback in internal.setbacks.items()} == {"b": "AgentSilent"}
    assert observe(internal=internal, now=NOW + SETBACK_SECONDS - 1).internal.setbacks
    assert not observe(internal=internal, now=NOW + SETBACK_SECONDS).internal.setbacks


def test_a_pod_is_misplaced_on_a_node_that_is_down_or_once_the_scheduler_has_long_refused_it():
    up, down = (StoredNode("uid", Node("a", {}, ready=ready), None) for ready in (True, False))
    silent = Setback(reason=Reason.AGENT_SILENT, message="", until=NOW + 1)
    assert not is_misplaced(pod(0), up, None, NOW)
    assert all(is_misplaced(pod(0), *place, NOW) for place in [(None, None), (down, None), (up, silent)])
    refused = pod(0, endpoint=None, unschedulable_since=NOW, problem=Problem(Reason.UNSCHEDULABLE, "anti-affinity"))
    assert [is_misplaced(refused, up, None, NOW + REFUSED_SECONDS + late) for late in (-1, 0)] == [False, True]


def test_a_node_on_which_pod_after_pod_fails_to_run_is_left_alone_for_longer_each_time():
    internal, now, waits = InternalStatus(), NOW, []
    for serial in (0, 0, *range(1, 9)):
        rejected = pod(serial, endpoint=None, termination=Termination(None), holds_room=False)
        internal = observe(rejected, internal=internal, now=now).internal
        waits.append(internal.setbacks["a"].until - now)
        now += waits[-1]
    assert waits == [SETBACK_SECONDS * factor for factor in (1, 1, 2, 4, 8, 16, 32, 64, 64, 64)]
