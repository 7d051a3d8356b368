import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.snapshot import (
    HOST,
    AllocatorConfig,
    Constraints,
    Forecast,
    Node,
    QuotaLimit,
    Request,
    Speeds,
)

pytestmark = pytest.mark.unit

CONFIG = AllocatorConfig("gpu", ("zone",))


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


def forecast(draw):
    scaling, apart, *rest = map(draw.choice, ([1, 0.5, 0.1, -0.2], [1, 0.4], [50, 5000], [2, 30], [0, 30]))
    together = tuple(size**scaling for size in range(1, 9))
    return Forecast(Speeds(together, tuple(apart * speed for speed in together)), *rest)


def any_snapshot(draw, movable):
    def rarely():
        return draw.randrange(6) == 0

    nodes = [
        Node(
            f"n{number}",
            {"gpu": draw.randint(0, 6), "cpu": draw.randint(0, 16)},
            {"zone": draw.choice("ab")},
            cordoned=rarely(),
            steady=not rarely(),
        )
        for number in range(draw.randint(1, 5))
    ]
    limit = QuotaLimit("a", "team", "gpu")
    requests, reporting, most_urgent = [], draw.choice([0, 0.5, 1]), draw.choice([0, 2])
    for number in range(draw.randint(1, 6)):
        minimum, namespace = draw.randint(1, 3), draw.choice("ab")
        needs = {"gpu": draw.choice([0, 1, 1, 2, 4]), "cpu": draw.randint(1, 3)}
        within = draw.choice([None, None, None, "zone", HOST])
        request = Request(
            f"j{number}",
            wanted=0 if rarely() else draw.randint(minimum, 8),
            minimum=minimum,
            needs=needs,
            held=tuple(node.name for node in draw.choices(nodes[:1] if within else nodes, k=draw.randint(0, 5))),
            created=draw.randint(0, 3),
            namespace=namespace,
            priority=draw.randint(0, most_urgent),
            within=within,
            charges={limit: needs["gpu"]} if namespace == "a" else {},
            starving=rarely(),
            movable=movable,
            sizes=draw.choice([None, frozenset(draw.sample(range(1, 9), draw.randint(0, 4)))]),
            forecast=forecast(draw) if draw.random() < reporting else None,
        )
        if request.sizes is None and rarely():
            faulty, suspect = (frozenset([draw.choice(nodes).name]) for _ in range(2))
            request = replace(request, constraints=Constraints(faulty=faulty), suspect=suspect)
        requests.append(request)
    return Snapshot(nodes, requests, {limit: draw.randint(0, 12)})


def on_many_snapshots(*, movable):
    """From plain seeds: Hypothesis takes longer to draw a snapshot than the allocator takes to answer it."""

    def decorate(check):
        def test():
            for seed in range(300):
                snapshot = any_snapshot(random.Random(f"{check.__name__} {seed}"), movable)
                try:
                    check(snapshot)
                except Exception as error:
                    error.add_note(f"with {snapshot}")
                    raise

        return test

    return decorate


def can_run(request):
    sizes = range(request.minimum, min(len(request.held), request.wanted) + 1)
    return any(request.sizes is None or size in request.sizes for size in sizes)


def is_at_rest(grants):
    return not any(one.additions or one.releases for one in grants.values())


@on_many_snapshots(movable=True)
def test_no_node_or_quota_is_overcommitted_even_while_leavers_linger(snapshot):
    grants = snapshot.grants()
    after = snapshot.after(grants, leavers_gone=False)

    assert min(amount for node in after.nodes for amount in node.free.values()) >= 0
    assert min(after.quotas.values()) >= 0
    cordoned = {node.name for node in snapshot.nodes if node.cordoned}
    assert not any(cordoned & set(one.additions) for one in grants.values())


@on_many_snapshots(movable=True)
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


@on_many_snapshots(movable=False)
def test_only_a_more_urgent_job_pauses_one(snapshot):
    grants = snapshot.grants()
    admitted = [one.priority for one in snapshot.requests if not can_run(one) and grants[one.key].size]
    displaced = [one.priority for one in snapshot.requests if grants[one.key].cause and grants[one.key].size]

    for request in snapshot.requests:
        if can_run(request) and not grants[request.key].size:
            assert max(admitted + displaced) > request.priority


@on_many_snapshots(movable=False)
def test_grants_that_are_carried_out_at_once_leave_nothing_to_change(snapshot):
    grants = snapshot.grants()
    after = snapshot.after(grants)
    if all(len(one.held) == grants[one.key].size for one in after.requests):
        assert is_at_rest(after.grants())


@on_many_snapshots(movable=True)
def test_any_snapshot_comes_to_rest_however_slowly_leavers_go(snapshot):
    delays = random.Random(str(snapshot.nodes)).choices([False, True], k=4)
    for lingering in [*delays, *[False] * 30]:
        grants = snapshot.grants()
        if is_at_rest(grants) and not any(one.releasing for one in snapshot.requests):
            break
        snapshot = snapshot.after(grants, leavers_gone=not lingering)

    assert is_at_rest(grants)
    assert all(len(one.held) == grants[one.key].size for one in snapshot.requests)
