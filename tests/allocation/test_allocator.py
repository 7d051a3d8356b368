from collections import Counter
from dataclasses import replace

import pytest

from steadystep_operator.allocation import allocator
from steadystep_operator.allocation.snapshot import HOST, AllocatorConfig, Constraints, Grant, Node, QuotaLimit, Request

pytestmark = pytest.mark.unit

CONFIG = AllocatorConfig("gpu", ("zone", "rack"))
LIMIT = QuotaLimit("default", "team-a", "requests.gpu")


def nodes(**free):
    return [Node(name, {"gpu": gpus}, capacity={"gpu": 4}) for name, gpus in free.items()]


def racked(**free):
    """A node named like a1x is in zone a and its rack 1."""
    return [replace(node, labels={"zone": node.name[0], "rack": node.name[1]}) for node in nodes(**free)]


def job(wanted, minimum=1, gpus=1, key="job", **fields):
    return Request(key, wanted, minimum, {"gpu": gpus}, **fields)


def allocate(cluster, requests, quotas=None):
    return allocator.allocate(cluster, requests, quotas or {}, CONFIG)


def grant(cluster, request, quotas=None):
    return allocate(cluster, [request], quotas)[request.key]


def sizes(cluster, *requests, quotas=None):
    grants = allocate(cluster, requests, quotas)
    return [grants[request.key].size for request in requests]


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
    assert grants == {"large": Grant(0, shortfall=why, place=1), "small": Grant(1, ("a",))}


def test_below_its_minimum_a_job_gives_everything_back_unless_that_would_lose_it():
    diminished = job(3, 3, held=("a", "a"))
    assert grant(nodes(a=0), diminished).size == 0
    assert grant(nodes(a=0), replace(diminished, pausable=False)).size == 2


def test_a_job_waits_for_the_room_of_its_own_departing_pod():
    waiting = job(3, 3, held=("a", "a"), releasing=("b",))
    assert grant(nodes(a=0, b=0), waiting).size == 3
    assert grant([*nodes(a=0), Node("b", {}, cordoned=True)], waiting).size == 0


def test_a_job_goes_in_the_smallest_domain_that_holds_it():
    cluster = racked(a1x=3, a2x=3, b1x=2, b1y=2, b2x=1)

    assert Counter(grant(cluster, job(4)).additions) == {"b1x": 2, "b1y": 2}
    assert Counter(grant(cluster, job(6)).additions) == {"a1x": 3, "a2x": 3}


def test_a_required_domain_bounds_a_job():
    cluster = racked(a1x=3, a2x=3, b1x=2, b1y=2)

    assert [grant(cluster, job(9, within=key)).size for key in (None, "zone", "rack", HOST)] == [9, 6, 4, 3]
    assert grant(cluster, job(9, within="zone", held=("b1x",))).size == 5
    assert "room for 4: 2 nodes outside its rack" in grant(cluster, job(5, 5, within="rack")).shortfall
    assert grant(nodes(unlabelled=4), job(1, within="zone")).size == 0


def test_growth_goes_near_and_shrinking_drops_the_farthest():
    cluster = racked(a1x=0, a1y=1, a2x=4, b1x=2)

    assert grant(cluster, job(3, held=("a1x",))).additions == ("a1y", "a2x")
    assert grant(cluster, job(3, held=("b1x", "a1x", "a2x", "a1y", "a1x"))).releases == ("b1x", "a2x")


def test_jobs_that_start_together_are_not_interleaved():
    grants = allocate(nodes(a=4, b=4), [job(8, key="one"), job(8, key="two")])

    assert sorted(one.additions for one in grants.values()) == [("a",) * 4, ("b",) * 4]


def test_a_scattered_job_is_pulled_together_one_replica_and_one_job_at_a_time():
    cluster = racked(a1x=2, a2x=2, b1x=0)
    scattered = job(3, held=("a1x", "a1x", "b1x"), movable=True)

    assert grant(cluster, scattered) == Grant(3, ("a1x",), releases=("b1x",), cause="move")
    assert (
        grant(cluster, replace(scattered, movable=False)) == grant(cluster, replace(scattered, minimum=3)) == Grant(3)
    )
    grants = allocate(cluster, [scattered, job(3, key="other", held=("a2x", "a2x", "b1x"), movable=True)])
    assert sum(bool(one.releases) for one in grants.values()) == 1


def test_a_replica_moves_to_free_a_node_for_a_job_that_waits():
    grants = allocate(nodes(a=3, b=3), [job(2, held=("a", "b")), job(1, gpus=4, key="large", created=1)])

    assert grants == {"job": Grant(2, ("a",), releases=("b",), cause="move"), "large": Grant(1, awaited=("b",))}


def test_an_urgent_job_shrinks_others_before_it_pauses_one():
    running = [job(3, key="low", held=("a",) * 3), job(3, 2, key="middle", priority=1, held=("b",) * 3)]

    def with_urgent(minimum, wanted=None, **fields):
        return sizes(nodes(a=0, b=0), *running, job(wanted or minimum, minimum, priority=5, **fields))

    assert with_urgent(2) == [1, 3, 2]
    assert with_urgent(3) == with_urgent(1, wanted=6) == [1, 2, 3]
    assert with_urgent(4) == [0, 2, 4]
    assert with_urgent(7) == with_urgent(1, preempts=False) == [3, 3, 0]


def test_a_pause_that_frees_enough_spares_the_jobs_that_could_shrink():
    running = [job(2, key="elastic", held=("a",) * 2), job(4, 4, key="rigid", held=("b",) * 4)]

    assert sizes(nodes(a=0, b=0), *running, job(4, 4, priority=1)) == [2, 0, 4]


def test_a_job_without_storage_is_only_shrunk():
    running = job(4, 2, key="volatile", held=("a",) * 4, pausable=False)

    assert sizes(nodes(a=0), running, job(2, 2, priority=1)) == [2, 2]
    assert sizes(nodes(a=0), running, job(3, 3, priority=1)) == [4, 0]


def test_taken_room_is_used_only_once_it_is_free_and_is_not_taken_twice():
    urgent = job(2, 2, priority=1)
    first = allocate(nodes(a=0), [job(4, key="low", held=("a",) * 4), urgent])
    leaving = allocate(nodes(a=0), [job(4, key="low", held=("a",) * 2, releasing=("a",) * 2), urgent])
    left = allocate(nodes(a=2), [job(4, key="low", held=("a",) * 2), urgent])

    assert (first["low"].releases, first["low"].cause, first["job"]) == (
        ("a", "a"),
        "preemption",
        Grant(2, awaited=("a", "a")),
    )
    assert (leaving["low"].size, leaving["low"].releases, leaving["job"]) == (2, (), Grant(2, awaited=("a", "a")))
    assert (left["low"].additions, left["job"].additions) == ((), ("a", "a"))


def test_nothing_is_evicted_in_vain():
    others = [job(1, key=name, held=(name,)) for name in "ab"]
    grants = allocate(nodes(a=2, b=2), [*others, job(1, gpus=4, key="large", priority=1), job(1, key="small")])

    assert {key: one.size for key, one in grants.items()} == {"a": 1, "b": 1, "large": 0, "small": 1}


def test_a_job_that_has_waited_long_has_a_node_set_aside():
    large = job(1, gpus=4, key="large", starving=True)
    small = [job(1, key=f"small-{number}", created=1) for number in range(3)]
    grants = allocate(nodes(a=2, b=2), [large, *small])

    assert [grants[one.key].additions for one in small] == [("b",), ("b",), ()]
    assert "set aside" in grants["small-2"].shortfall
    assert sizes(nodes(a=2, b=2), large, job(4, created=1)) == [0, 4], "what can be taken back may fill the gap"
    assert sizes(nodes(a=2, b=2), replace(large, needs={"gpu": 5}), *small) == [0, 1, 1, 1]


def test_gpus_are_shared_between_namespaces_and_then_their_jobs():
    alone = job(12, key="alone", namespace="a")
    crowd = [job(12, key=f"crowd-{number}", namespace="b") for number in range(3)]

    assert sizes(nodes(n=12), alone, *crowd) == [6, 2, 2, 2]
    assert sizes(nodes(n=0), replace(alone, held=("n",) * 12), *crowd) == [6, 2, 2, 2]
    assert sizes(nodes(n=12), replace(alone, wanted=3), *crowd) == [3, 3, 3, 3]
    assert sizes(nodes(n=0), replace(alone, held=("n",) * 2), replace(crowd[0], held=("n",) * 3)) == [2, 3]


def test_a_quota_bounds_a_job_and_is_named():
    charged, quotas = job(8, 2, charges={LIMIT: 1000}), {LIMIT: 3000}

    assert grant(nodes(a=8), charged, quotas).size == 3
    refused = grant(nodes(a=8), replace(charged, minimum=4), quotas)
    assert refused.size == 0
    assert refused.shortfall.endswith("room for 3: quota team-a allows 3 more requests.gpu, and a replica takes 1")


def test_an_urgent_job_takes_quota_from_its_own_namespace_only():
    own = job(3, key="own", held=("a",) * 3, charges={LIMIT: 1000})
    foreign = job(3, key="foreign", held=("a",) * 3, namespace="other", priority=-1)

    assert sizes(nodes(a=8), own, foreign, job(2, 2, priority=1, charges={LIMIT: 1000}), quotas={LIMIT: 0}) == [1, 3, 2]


def test_a_node_that_has_flickered_serves_only_a_minimum():
    cluster = [*nodes(a=1), Node("b", {"gpu": 4}, steady=False)]

    assert grant(cluster, job(4)).shortfall.endswith("1 node not steady yet, 1 node with too little free gpu")
    assert [grant(cluster, job(9, minimum)).additions.count("b") for minimum in (1, 3)] == [0, 3]


def test_absurd_needs_and_vanished_nodes_harm_no_other_job():
    absurd, orphan = job(1, gpus=10**40, key="absurd", starving=True), job(2, key="orphan", held=("gone",))

    assert sizes(nodes(a=2), absurd, orphan, job(1)) == [0, 2, 1]
    assert sizes([], job(1)) == [0]


def test_a_job_with_sizes_gets_one_of_them_and_hears_why():
    def granted(free, wanted, minimum=1, **fields):
        return grant(nodes(a=free), job(wanted, minimum, sizes=frozenset({1, 2, 4, 8}), **fields))

    assert granted(7, 8).additions == ("a",) * 4
    assert granted(7, 8).shortfall.startswith(
        "wants 8 replicas, has 4: the next size that it can run at is 8, and there is room for 7"
    )
    assert granted(9, 6).shortfall == "wants 6 replicas, has 4: it can run at no size from 5 to 6"
    assert granted(9, 7, 5) == Grant(0, shortfall="wants 7 replicas, has 0: it can run at no size from 5 to 7")
    assert granted(3, 8, 3).shortfall.startswith("needs at least 4 replicas, and there is room for 3")
    assert [granted(free, 4, held=("a",) * 3).size for free in (0, 1)] == [2, 4]


def test_a_job_with_sizes_gives_and_takes_whole_steps():
    stepped = job(8, key="stepped", sizes=frozenset({2, 4, 8}))

    assert sizes(nodes(a=0), replace(stepped, held=("a",) * 8), job(1, priority=1)) == [4, 1]
    assert sizes(nodes(a=0), replace(stepped, held=("a",) * 4), job(8, held=("a",))) == [2, 3]
    assert sizes(nodes(a=0), replace(stepped, held=("a",) * 2), job(8, held=("a",) * 6)) == [4, 4]
    assert sizes(nodes(a=0), replace(stepped, held=("a",) * 4, priority=1), job(4, held=("a",) * 4)) == [4, 4]


def test_a_suspect_node_is_the_last_to_get_a_replica_and_no_replica_is_moved_there():
    suspect = frozenset("a")
    assert grant(nodes(a=3, b=1), job(2, held=("a",), suspect=suspect)).additions == ("b",)
    assert grant(nodes(a=3, b=1), job(3, held=("a",), suspect=suspect)).additions == ("a", "b")
    spread = job(3, held=("a", "a", "b"), movable=True)
    assert grant(nodes(a=1, b=0), spread).releases == ("b",)
    assert grant(nodes(a=1, b=0), replace(spread, suspect=suspect)).releases == ()


FAULTY_A = Constraints(faulty=frozenset("a"))


@pytest.mark.parametrize(("room", "additions"), [(2, ("c", "c")), (1, ("c",))])
def test_a_job_moves_off_a_faulty_node_even_if_it_shrinks(room, additions):
    answer = grant(nodes(a=2, b=0, c=room), job(3, minimum=2, held=("a", "a", "b"), constraints=FAULTY_A))
    assert (answer.releases, answer.additions, answer.cause) == (("a", "a"), additions, "move")


def test_a_job_whose_minimum_fits_nowhere_else_uses_a_faulty_node():
    assert grant(nodes(a=0, b=1), job(3, minimum=2, held=("a",) * 3, constraints=FAULTY_A)) == Grant(3)
    assert sorted(grant(nodes(a=4, b=1), job(3, minimum=2, constraints=FAULTY_A)).additions) == ["a", "a", "b"]


def test_it_does_not_leave_for_room_that_a_more_urgent_job_gets():
    grants = allocate(nodes(a=0, b=1), [job(1, held=("a",), constraints=FAULTY_A), job(1, key="urgent", priority=1)])
    assert (grants["job"], grants["urgent"].additions) == (Grant(1), ("b",))


def test_a_job_in_one_domain_moves_as_a_whole():
    request = job(2, held=("a", "a"), within=HOST, constraints=FAULTY_A)
    assert grant(nodes(a=0, b=1, c=2), request).additions == ("c", "c")


def test_waiting_jobs_take_turns_between_namespaces():
    sweep = [job(1, key=f"sweep-{number}", namespace="a", created=number) for number in range(57)]
    late = [job(1, key=f"late-{number}", namespace="b", created=100 + number) for number in range(2)]
    grants = allocate(nodes(a=2), sweep + late)
    assert [key for key, granted in grants.items() if granted.size] == ["sweep-0", "late-0"]
    queue = sorted((granted.place, key) for key, granted in grants.items() if granted.place)
    assert queue[:4] == [(1, "sweep-1"), (2, "late-1"), (3, "sweep-2"), (4, "sweep-3")]


def test_of_namespaces_that_hold_the_same_the_one_that_started_a_job_last_goes_last():
    grants = allocate(nodes(a=1), [job(1, key="old", namespace="a", last_start=5), job(1, namespace="b", created=9)])
    assert (grants["old"].size, grants["job"].size) == (0, 1)


def test_room_is_not_made_on_a_node_that_the_scheduler_has_refused():
    low = job(4, key="low", held=("a", "a", "b", "b"))
    grants = allocate(nodes(a=0, b=0), [low, job(2, 2, priority=1, caps={"a": 1, "b": 1})])
    assert sorted(grants["low"].releases) == sorted(grants["job"].awaited) == ["a", "b"]
    assert not allocate(nodes(a=0, b=0), [low, job(2, 2, priority=1, caps={"a": 0, "b": 1})])["low"].releases


def test_a_job_that_an_empty_cluster_would_not_hold_is_told_so():
    cluster = [Node(name, {"gpu": 0}, capacity={"gpu": 2000}) for name in "abc"]
    assert grant(cluster, job(1, gpus=4000)).shortfall.endswith(
        "the cluster is too small: a replica takes 4 gpu (gpusPerReplica), and no node has more than 2"
    )
    assert grant(cluster, job(8, 8, gpus=1000)).shortfall.endswith("with no other pod, it would hold 6 replicas")
    assert "too small" not in grant(cluster, job(6, 6, gpus=1000)).shortfall
