import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from steadystep.contract.goodput.batch_size import BatchLimits
from steadystep.contract.goodput.steptime import ExchangeTime, Placement, StepTimeModel
from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.goodput.knapsack import Choices, best_options
from steadystep_operator.allocation.goodput.speeds import speed, speeds
from steadystep_operator.allocation.snapshot import (
    AllocatorConfig,
    Constraints,
    Forecast,
    Grant,
    Node,
    QuotaLimit,
    Request,
    Requirement,
    Speeds,
)

pytestmark = pytest.mark.unit

CONFIG = AllocatorConfig("gpu", ())
NEIGHBOUR = Request("neighbour", 1, 1, {"gpu": 1}, held=("elsewhere",))


def job(key, scaling, wanted=8, steps_left=10_000, resize_seconds=1, apart=1.0, **fields):
    """Its speed is its size to the power of `scaling`, times `apart` on several nodes."""
    together = tuple(size**scaling for size in range(1, wanted + 1))
    forecast = Forecast(Speeds(together, tuple(apart * one for one in together)), steps_left, resize_seconds)
    return Request(key, wanted, 1, {"gpu": 1}, forecast=forecast, **fields)


def grants(free, *requests, quotas=None):
    nodes = [Node(name, {"gpu": gpus}, {"name": name}) for name, gpus in free.items()]
    return allocate(nodes, requests, quotas or {}, CONFIG)


def sizes(free, *requests, quotas=None):
    return [grant.size for grant in grants(free, *requests, quotas=quotas).values()]


def test_the_job_that_scales_better_gets_more():
    held = ("n",) * 4
    granted = grants({"n": 0}, job("a", 1, held=held), job("b", 0.1, held=held))

    assert (granted["a"].size, granted["b"].size, granted["b"].cause) == (7, 1, "preemption")
    assert "shared by goodput" in granted["b"].shortfall


def test_the_job_that_is_nearer_its_end_gets_more():
    assert sizes({"n": 8}, job("a", 1, steps_left=3000), job("b", 1, steps_left=9000)) == [6, 2]


def test_with_room_for_all_every_job_gets_what_it_wants():
    assert sizes({"n": 16}, job("a", 1), job("b", -1)) == [8, 8]


def test_a_job_with_no_rival_keeps_all_that_it_can_get_however_badly_it_scales():
    urgent = job("urgent", 1, wanted=1, priority=1, held=("n",))

    assert sizes({"n": 0}, urgent, job("a", -1, held=("n",) * 3)) == [1, 3]
    assert sizes({"n": 2}, job("a", -1, held=("n",))) == [3]


def test_a_resize_must_repay_its_cost():
    def after(resize_seconds):
        both = (
            job(key, power, held=("n",) * 4, resize_seconds=resize_seconds) for key, power in (("a", 1), ("b", 0.5))
        )
        return sizes({"n": 0}, *both)

    assert (after(1), after(120)) == ([7, 1], [4, 4])
    ending = grants(
        {"n": 2, "elsewhere": 0}, job("a", 1, held=("n",) * 4, steps_left=40, resize_seconds=30), NEIGHBOUR
    )["a"]
    assert (ending.size, ending.shortfall.endswith("the 2 more that fit would not repay a resize")) == (4, True)


def test_a_namespace_keeps_its_fair_share_however_badly_it_scales():
    others = [job("b", 1, namespace="other"), job("c", 0.1, namespace="other")]

    assert sizes({"n": 12}, job("a", 0.1), *others) == [6, 5, 1]
    assert sizes({"n": 0}, job("a", 0.1, wanted=12, held=("n",) * 12), *others) == [6, 5, 1]


def test_a_job_that_has_reported_nothing_gets_an_equal_share():
    silent = replace(job("c", 1), forecast=None)

    assert sizes({"n": 0}, job("a", 1, held=("n",) * 8), job("b", 0.1, held=("n",) * 4), silent) == [7, 1, 4]


def test_a_large_job_that_does_little_good_still_gets_its_minimum():
    large = replace(job("c", 0.1, steps_left=1e9), minimum=6)

    assert sizes({"n": 0}, job("a", 1, held=("n",) * 4), job("b", 1, held=("n",) * 4), large) == [1, 1, 6]


def test_priority_comes_before_goodput():
    assert sizes({"n": 0}, job("a", 0.1, priority=1), job("b", 1, held=("n",) * 6)) == [5, 1]


def test_nothing_is_taken_for_a_job_that_could_not_use_it():
    confined = job("a", 1, held=("m",) * 2, constraints=Constraints((Requirement("name", "In", ("m",)),)))

    assert sizes({"m": 0, "n": 0}, confined, job("b", 0.1, held=("n",) * 6)) == [2, 6]


def test_a_quota_is_divided_by_goodput():
    charges = {QuotaLimit("default", "team", "gpu"): 1}
    both = [job(key, scaling, held=("n",) * 3, charges=charges) for key, scaling in (("a", 1), ("b", 0.1))]

    assert sizes({"n": 20}, *both, quotas=dict.fromkeys(charges, 0)) == [5, 1]


def test_a_job_that_is_slow_across_nodes_moves_onto_one_if_it_can_be_paused():
    split = job("a", 1, wanted=16, apart=0.2, held=("m", "n"))
    free = {"m": 0, "n": 0, "o": 4, "elsewhere": 0}

    moved = grants(free, split, NEIGHBOUR)["a"]
    assert replace(moved, shortfall=None) == Grant(4, ("o",) * 4, releases=("m", "n"), cause="move")
    assert not grants(free, replace(split, pausable=False), NEIGHBOUR)["a"].releases


@pytest.mark.parametrize("count", [4, 80])
def test_the_knapsack_finds_the_most_worth_within_its_budget(count):
    draw = random.Random(count)
    jobs = [
        Choices(np.array(sorted(draw.sample(range(2, 20, 2), 4))), np.cumsum([draw.random() for _ in range(4)]))
        for _ in range(count)
    ]
    best = {0: 0.0}  # by amount spent
    for one in jobs:
        totals = itertools.product(best.items(), zip(*one, strict=True))
        best = dict(sorted((spent + cost, total + worth) for (spent, total), (cost, worth) in totals))

    picks = list(zip(jobs, best_options(jobs, 9 * count), strict=True))
    assert sum(one.costs[pick] for one, pick in picks) <= 9 * count
    most = max(total for spent, total in best.items() if spent <= 9 * count)
    assert sum(one.utilities[pick] for one, pick in picks) == pytest.approx(most)


def test_a_fixed_batch_is_forecast_by_its_throughput():
    model = StepTimeModel(pass_seconds=0, sample_seconds=0.01, across_nodes=ExchangeTime(seconds=0.5))
    fixed = BatchLimits(240, 240)
    forecast = speeds(model, fixed, most_replicas=40, workers_per_replica=2, most_on_a_node=3)

    assert forecast.together == pytest.approx([1 / 1.2, 1 / 0.6, 1 / 0.4])
    assert forecast.apart[:3] == pytest.approx([1 / 1.2, 1 / 1.1, 1 / 0.9])
    exact = [speed(model, Placement(2 * size, 2), fixed) for size in range(2, 41)]
    assert forecast.apart[1:] == pytest.approx(exact, rel=0.02)


def test_no_plan_returns_a_job_to_its_faulty_node():
    leaver = job("a", 1, held=("bad",) * 4, constraints=Constraints(faulty=frozenset(["bad"])))
    granted = grants({"bad": 0, "n": 2}, leaver, job("b", 0.5, held=("n",) * 2))
    assert (granted["a"].releases, granted["a"].cause) == (("bad",) * 4, "move")
