import math
import random
from collections import Counter

import pytest

from steadystep.training.sharding.placement import Host, Placement

pytestmark = pytest.mark.unit


def settled(sizes, present, hosts):
    placement = Placement(sizes, present, hosts)
    while placement.even_out(math.inf):
        pass
    return placement


@pytest.mark.parametrize("seed", range(40))
def test_two_holders_stay_as_far_apart_as_can_be_through_any_changes(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 1, 10, 300, 1000]) for _ in range(draw.randint(1, 60))]
    everyone = {rank: Host(rank // 4, rank // 2) for rank in range(12)}
    holders = [()] * len(sizes)
    for _ in range(6):
        hosts = {rank: everyone[rank] for rank in sorted(draw.sample(range(12), draw.randint(1, 12)))}
        placement = Placement(sizes, holders, hosts)
        for old, new in zip(holders, placement.holders, strict=True):
            assert set(old) & set(new) or not set(old) & hosts.keys(), "a surviving holder stays"
        before = placement.holders
        placement.even_out(draw.randint(1, 2000))
        holders = placement.holders
        assert all(set(old) & set(new) for old, new in zip(before, holders, strict=True))
        for field in Host._fields:
            most = min(2, len({getattr(host, field) for host in hosts.values()}))
            assert {len({getattr(hosts[rank], field) for rank in own}) for own in holders} == {most}
        assert {len(set(own)) for own in holders} == {min(2, len(hosts))}


@pytest.mark.parametrize("workers", [3, 4, 8, 32])
def test_a_transformer_is_shared_out_evenly_and_a_joiner_gets_its_part_in_a_few_steps(workers):
    sizes = [130, 130, *[17, 4, 4, 17, 59, 59, 59, 0, 0] * 32]  # as an 8B model has them, in millions
    hosts = {rank: Host(rank, rank) for rank in range(workers + 1)}
    fewer = settled(sizes, [()] * len(sizes), dict(list(hosts.items())[:-1]))
    assert max(fewer.loads.values()) <= 1.15 * 2 * sum(sizes) / workers
    assert len(Counter(map(frozenset, fewer.holders))) >= workers, "a worker has more than one partner"

    grown, steps = Placement(sizes, fewer.holders, hosts), 0
    assert grown.loads[workers] == 0
    while grown.even_out(sum(sizes) / 4):
        steps += 1
    assert steps <= 8
    assert max(grown.loads.values()) <= 1.15 * 2 * sum(sizes) / (workers + 1)
