import pytest

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.capacity.demand import demand_of
from steadystep_operator.kube.policy.decision import decide
from steadystep_operator.kube.policy.events import events_between
from steadystep_operator.kube.policy.faulty_nodes import faulty_nodes
from support.observations import conditions, observe, pod, saved, training

pytestmark = pytest.mark.unit

PODS = pod(0), pod(1, "b"), pod(2, "b")


def hear(before=None, pods=PODS, **times):
    reports = {name: None if count is None else training(outvoted=count) for name, count in times.items()}
    return decide(observe(*pods, reports=reports, **saved(before) if before else {}), Grant(len(pods)))


def faulty(decision):
    return faulty_nodes(saved(decision)["internal"])


def test_once_counts_once_however_often_it_is_reported_and_through_a_restart():
    decision = hear(hear(hear(hear(p0=1, p1=1), p0=1, p1=1), p0=None, p1=None), p0=1, p1=1)
    assert faulty(decision) == set()
    assert "FaultyNode" not in conditions(decision.status)


def test_a_node_answers_for_all_of_its_pods_even_those_that_have_gone():
    assert faulty(hear(p1=2)) == faulty(hear(p1=1, p2=1)) == {"b"}
    replaced = hear(hear(p1=1), pods=(PODS[0], PODS[2]), p2=1)
    assert (faulty(replaced), saved(replaced)["internal"].outvoted_pods) == ({"b"}, {"p2": 1})


def test_each_node_is_named_in_status_and_in_an_event():
    steps = [hear(), first := hear(hear(), p1=2), second := hear(first, p0=2, p1=2)]
    (one,), (two,) = (events_between(a.status, b.status) for a, b in (steps[:2], steps[1:]))
    assert (one.reason, one.warning, conditions(second.status)["FaultyNode"]) == (
        "FaultyNode",
        True,
        ("True", "FaultyNode"),
    )
    assert one.message.startswith("on node b,")
    assert two.message.startswith("on each of the nodes a, b,")


def test_counting_on_changes_nothing():
    first = hear(p1=2)
    assert hear(first, p1=2**62).status == first.status


def test_a_job_that_has_all_its_pods_still_asks_to_leave():
    assert demand_of(observe(*PODS, reports={"p1": training(outvoted=1)}), None).is_met
    demand = demand_of(observe(*PODS, reports={"p1": training(outvoted=2)}), None)
    assert (demand.is_met, demand.request.constraints.faulty) == (False, {"b"})


@pytest.mark.parametrize(
    ("changes", "leaves"),
    [
        ({"checkpoint": {"claimName": "runs"}}, True),
        ({"checkpoint": {"claimName": "runs"}, "obstacle": Problem(Reason.POD_REFUSED)}, False),
        ({}, False),
    ],
)
def test_a_lone_pod_leaves_only_if_another_can_take_up_its_state(changes, leaves):
    assert demand_of(observe(pod(0), reports={"p0": training(outvoted=2)}, **changes), None).is_met != leaves
