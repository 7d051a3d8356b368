from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.snapshot import (
    HOST,
    AllocatorConfig,
    Forecast,
    Node,
    QuotaLimit,
    Request,
    Speeds,
)

pytestmark = pytest.mark.unit

CONFIG = AllocatorConfig("gpu", ("zone",))
seeded = settings(derandomize=True, max_examples=300, deadline=None)


@dataclass
class Snapshot:
    nodes: list
    requests: list
    quotas: dict

    def grants(self):
        return allocate(self.nodes, self.requests, self.quotas, CONFIG)

    def after(self, grants, *, leavers_gone=True):
        free, quotas, requests = {node.name: Counter(node.free) for node in self.nodes}, Counter(self.quotas), []
        for request in self.requests:
            granted = grants[request.key]
            leaving = (*request.releasing, *granted.releases)
            for names, sign in ((granted.additions, -1), (leaving if leavers_gone else (), 1)):
                for name in names:
                    free[name].update({resource: sign * need for resource, need in request.needs.items()})
                    quotas.update({limit: sign * need for limit, need in request.charges.items()})
            held = (Counter(request.held) - Counter(granted.releases) + Counter(granted.additions)).elements()
            requests.append(replace(request, held=tuple(held), releasing=() if leavers_gone else leaving))
        return Snapshot([replace(node, free=free[node.name]) for node in self.nodes], requests, dict(quotas))


def forecast(scaling, apart, *rest):
    together = tuple(size**scaling for size in range(1, 9))
    return Forecast(Speeds(together, tuple(apart * speed for speed in together)), *rest)


forecasts = st.builds(forecast, *map(st.sampled_from, ([1, 0.5, 0.1, -0.2], [1, 0.4], [50, 5000], [2, 30], [0, 30])))


@st.composite
def snapshots(draw, movable=False):
    rarely = st.integers(0, 5).map(lambda number: number == 0)
    nodes = [
        Node(
            f"n{number}",
            {"gpu": draw(st.integers(0, 6)), "cpu": draw(st.integers(0, 16))},
            {"zone": draw(st.sampled_from("ab"))},
            cordoned=draw(rarely),
            steady=not draw(rarely),
        )
        for number in range(draw(st.integers(1, 5)))
    ]
    limit = QuotaLimit("a", "team", "gpu")
    requests, reports = [], draw(st.sampled_from([st.none(), st.none() | forecasts, forecasts]))
    priorities = st.integers(0, draw(st.sampled_from([0, 2])))
    for number in range(draw(st.integers(1, 6))):
        minimum, namespace = draw(st.integers(1, 3)), draw(st.sampled_from("ab"))
        needs = {"gpu": draw(st.sampled_from([0, 1, 1, 2, 4])), "cpu": draw(st.integers(1, 3))}
        within = draw(st.sampled_from([None, None, None, "zone", HOST]))
        places = st.lists(st.sampled_from([node.name for node in (nodes[:1] if within else nodes)]), max_size=5)
        request = Request(
            f"j{number}",
            wanted=0 if draw(rarely) else draw(st.integers(minimum, 8)),
            minimum=minimum,
            needs=needs,
            held=tuple(draw(places)),
            created=draw(st.integers(0, 3)),
            namespace=namespace,
            priority=draw(priorities),
            within=within,
            charges={limit: needs["gpu"]} if namespace == "a" else {},
            starving=draw(rarely),
            movable=movable,
            sizes=draw(st.none() | st.frozensets(st.integers(1, 8), max_size=4)),
            forecast=draw(reports),
        )
        requests.append(request)
    return Snapshot(nodes, requests, {limit: draw(st.integers(0, 12))})


def can_run(request):
    sizes = range(request.minimum, min(len(request.held), request.wanted) + 1)
    return any(request.sizes is None or size in request.sizes for size in sizes)


def is_at_rest(grants):
    return not any(one.additions or one.releases for one in grants.values())


@seeded
@given(snapshots(movable=True))
def test_no_node_or_quota_is_overcommitted_even_while_leavers_linger(snapshot):
    grants = snapshot.grants()
    after = snapshot.after(grants, leavers_gone=False)

    assert min(amount for node in after.nodes for amount in node.free.values()) >= 0
    assert min(after.quotas.values()) >= 0
    cordoned = {node.name for node in snapshot.nodes if node.cordoned}
    assert not any(cordoned & set(one.additions) for one in grants.values())


@seeded
@given(snapshots(movable=True))
def test_a_job_has_its_minimum_or_nothing_in_its_domain_and_hears_why(snapshot):
    grants, zones = snapshot.grants(), {node.name: node.labels["zone"] for node in snapshot.nodes}

    for request in snapshot.after(grants).requests:
        granted = grants[request.key]
        assert granted.size == 0 or request.minimum <= granted.size <= request.wanted
        assert request.sizes is None or granted.size in {0, *request.sizes}
        assert len(request.held) <= granted.size
        assert (granted.shortfall is None) == (granted.size == request.wanted)
        assert (
            not request.within or len({zones[name] if request.within == "zone" else name for name in request.held}) <= 1
        )
    assert replace(snapshot, nodes=snapshot.nodes[::-1], requests=snapshot.requests[::-1]).grants() == grants


@seeded
@given(snapshots())
def test_only_a_more_urgent_job_pauses_one(snapshot):
    grants = snapshot.grants()
    admitted = [one.priority for one in snapshot.requests if not can_run(one) and grants[one.key].size]
    displaced = [one.priority for one in snapshot.requests if grants[one.key].cause and grants[one.key].size]

    for request in snapshot.requests:
        if can_run(request) and not grants[request.key].size:
            assert max(admitted + displaced) > request.priority


@seeded
@given(snapshots())
def test_grants_that_are_carried_out_at_once_leave_nothing_to_change(snapshot):
    grants = snapshot.grants()
    after = snapshot.after(grants)
    if all(len(one.held) == grants[one.key].size for one in after.requests):
        assert is_at_rest(after.grants())


@seeded
@given(snapshots(movable=True), st.lists(st.booleans(), max_size=4))
def test_any_snapshot_comes_to_rest_however_slowly_leavers_go(snapshot, delays):
    for lingering in [*delays, *[False] * 30]:
        grants = snapshot.grants()
        if is_at_rest(grants) and not any(one.releasing for one in snapshot.requests):
            break
        snapshot = snapshot.after(grants, leavers_gone=not lingering)

    assert is_at_rest(grants)
    assert all(len(one.held) == grants[one.key].size for one in snapshot.requests)
