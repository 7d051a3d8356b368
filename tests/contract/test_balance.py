import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.balance import Balancer
from steadystep.contract.batch import plan_batch

pytestmark = pytest.mark.unit


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 3000), st.lists(st.floats(0.01, 100), min_size=1, max_size=12), st.integers(1, 64), st.booleans())
def test_shares_by_speed_are_exact_and_no_move_would_finish_sooner(samples, speeds, limit, fixed):
    plan = plan_batch(samples, len(speeds), limit, fixed_cuts=fixed, speeds=speeds)

    assert sum(plan.shares) == samples
    assert plan.micro_batch_size <= limit
    assert not fixed or sum(plan.ranks, ()) == plan_batch(samples, 1, limit, fixed_cuts=True).ranks[0]
    loads = list(zip([len(sizes) for sizes in plan.ranks] if fixed else plan.shares, speeds, strict=True))
    last = max((load / speed for load, speed in loads if load > 1), default=0)
    assert last <= min((load + 1) / speed for load, speed in loads) * (1 + 1e-9)


def shares_over_time(balancer, costs, steps, draw):
    def plan_for(speeds):
        return plan_batch(100, 3, 8, speeds=speeds)

    seen = []
    for _ in range(steps):
        shares = plan_for(balancer.speeds).shares
        stall = [draw.choice([1, 1, 1.02, 3]) for _ in shares]
        balancer.observe(
            shares, [n * cost * noise for n, cost, noise in zip(shares, costs, stall, strict=True)], plan_for
        )
        seen += [shares] if shares not in seen[-1:] else []
    return seen


def test_shares_follow_a_throttled_device_and_return_but_ignore_noise():
    balancer, draw = Balancer(3), random.Random(0)

    assert shares_over_time(balancer, [0.01, 0.01, 0.01], 300, draw) == [(34, 33, 33)]
    assert shares_over_time(balancer, [0.01, 0.02, 0.01], 300, draw) == [(34, 33, 33), (40, 20, 40)]
    assert shares_over_time(balancer, [0.01, 0.01, 0.01], 300, draw) == [(40, 20, 40), (34, 33, 33)]
