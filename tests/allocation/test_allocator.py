from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.eligibility import exclusion
from steadystep_operator.allocation.snapshot import Constraints, Grant, Node, Request, Requirement, Taint, Toleration


def nodes(**free):
    return [Node(name, {"gpu": gpus}) for name, gpus in free.items()]


def job(wanted, minimum=1, gpus=1, key="job", **fields):
    return Request(key, wanted, minimum, {"gpu": gpus}, **fields)


def grant(cluster, request):
    return allocate(cluster, [request])[request.key]


def test_a_job_goes_on_the_tightest_node_that_holds_all_of_it():
    assert grant(nodes(a=8, b=4, c=1), job(3)).additions == ("b",) * 3


def test_a_job_that_no_node_holds_goes_on_as_few_as_can_be():
    assert Counter(grant(nodes(a=1, b=2, c=4, d=3), job(6)).additions) == {"c": 4, "b": 2}


def test_growth_goes_beside_the_rest():
    assert grant(nodes(a=2, b=1), job(3, held=("b",))).additions == ("b", "a")


def test_every_minimum_comes_before_anyones_growth():
    grants = allocate(nodes(a=4), [job(4, key="older", created=1), job(4, 2, key="younger", created=2)])
    assert (grants["older"].size, grants["younger"].size) == (2, 2)


def test_a_job_that_cannot_start_holds_no_one_up():
    grants = allocate(nodes(a=2, b=2), [job(1, gpus=4, key="large", created=1), job(1, key="small", created=2)])
    why = "needs at least 1 replica, and there is room for 0: 2 nodes with too little free gpu"
    assert grants == {"large": Grant(0, shortfall=why), "small": Grant(1, ("a",))}


def test_below_its_minimum_a_job_gives_everything_back_unless_that_would_lose_it():
    diminished = job(3, 3, held=("a", "a"))
    assert grant(nodes(a=0), diminished).size == 0
    assert grant(nodes(a=0), replace(diminished, pausable=False)).size == 2


def test_a_job_waits_for_the_room_of_its_own_departing_pod():
    waiting = job(3, 3, held=("a", "a"), releasing=("b",))
    assert grant(nodes(a=0, b=0), waiting).size == 3
    assert grant([*nodes(a=0), Node("b", {}, cordoned=True)], waiting).size == 0


@pytest.mark.parametrize(
    ("requirement", "matches"),
    [
        (Requirement("zone", "In", ("a", "b")), True),
        (Requirement("zone", "NotIn", ("a",)), False),
        (Requirement("absent", "NotIn", ("a",)), True),
        (Requirement("zone", "Exists"), True),
        (Requirement("zone", "DoesNotExist"), False),
        (Requirement("memory", "Gt", ("9",)), True),
        (Requirement("memory", "Lt", ("80",)), False),
        (Requirement("zone", "Gt", ("1",)), False),
        (Requirement("metadata.name", "In", ("n",), on_name=True), True),
    ],
)
def test_node_affinity(requirement, matches):
    node = Node("n", {}, labels={"zone": "a", "memory": "80"})
    assert (exclusion(node, Constraints(terms=((), (requirement,)))) is None) == matches


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        (Toleration(operator="Exists"), True),
        (Toleration("team", value="a"), True),
        (Toleration("team", value="b"), False),
        (Toleration("team", "Exists", effect="NoExecute"), False),
    ],
)
def test_taints(toleration, tolerated):
    node = Node("n", {}, taints=(Taint("team", "a"), Taint("busy", effect="PreferNoSchedule")))
    assert (exclusion(node, Constraints(tolerations=(toleration,))) is None) == tolerated


@st.composite
def snapshots(draw):
    amounts = st.fixed_dictionaries({"gpu": st.integers(-1, 8), "cpu": st.integers(0, 16)})
    cluster = [
        Node(f"n{index}", draw(amounts), cordoned=draw(st.integers(0, 4)) == 0)
        for index in range(draw(st.integers(1, 6)))
    ]
    requests = []
    for index in range(draw(st.integers(1, 5))):
        minimum = draw(st.integers(1, 4))
        needs = {"gpu": draw(st.integers(0, 4)), "cpu": draw(st.integers(1, 4))}
        held = tuple(node.name for node in draw(st.lists(st.sampled_from(cluster), max_size=4)))
        wanted = draw(st.just(0) | st.integers(minimum, 10))
        requests.append(Request(f"j{index}", wanted, minimum, needs, held=held, created=draw(st.integers(0, 3))))
    return cluster, requests


def taken(requests, grants, node):
    return sum(
        (Counter(one.needs) for one in requests for name in grants[one.key].additions if name == node.name), Counter()
    )


@settings(derandomize=True, max_examples=200, deadline=None)
@given(snapshots())
def test_no_node_is_overcommitted_and_each_job_has_its_minimum_or_nothing(snapshot):
    cluster, requests = snapshot
    grants = allocate(cluster, requests)
    for node in cluster:
        used = taken(requests, grants, node)
        assert all(amount <= node.free[resource] for resource, amount in used.items())
        assert not (node.cordoned and used)
    for request in requests:
        granted = grants[request.key]
        assert granted.size == 0 or request.minimum <= granted.size <= request.wanted
        assert len(granted.additions) == max(0, granted.size - len(request.held))
        assert (granted.shortfall is None) == (granted.size == request.wanted)
    assert allocate(cluster[::-1], requests[::-1]) == grants


@settings(derandomize=True, max_examples=200, deadline=None)
@given(snapshots())
def test_once_the_grants_are_carried_out_nothing_more_changes(snapshot):
    cluster, requests = snapshot
    grants = allocate(cluster, requests)
    after = [
        replace(node, free={name: free - taken(requests, grants, node)[name] for name, free in node.free.items()})
        for node in cluster
    ]
    again = allocate(after, [replace(one, held=one.held + grants[one.key].additions) for one in requests])
    assert {key: (one.size, one.additions) for key, one in again.items()} == {
        key: (one.size, ()) for key, one in grants.items()
    }
