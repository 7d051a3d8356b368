"""The golden values here are a promise to stored runs. A change that breaks them is wrong."""

import itertools
import random
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.data.orders import epoch_order
from steadystep.contract.data.streams import Planner, Position
from steadystep.contract.order import data_digest
from steadystep.contract.settings import DataOrder, Experiment, SourceShape

pytestmark = pytest.mark.unit


class Shards:
    def count(self, key, most):
        return min(most, key.shard * 37 % 101)

    def take(self, pick):
        pass


def picks(kind, sources, steps, batch=8):
    order = DataOrder(kind=kind, sources=sources)
    planner = Planner(
        Experiment(global_batch_size=batch, steps=steps, seed=7, order=order), Position.first(order), Shards()
    )
    return [pick for _ in range(steps) for pick in planner.next_step()[1]]


def indexes(kind, values, epoch=2):
    experiment = Experiment(global_batch_size=8, steps=1, seed=7, samples=len(values), order=DataOrder(kind=kind))
    order = epoch_order(experiment, epoch, list(itertools.accumulate(values)) if kind == "Weighted" else values)
    return [order[position] for position in range(len(values))]


def test_golden_streams():
    stream, mixed = SourceShape(shards=40, shuffle_buffer=100), SourceShape(samples=50, weight=0.3)
    alone, mixture = picks("Stream", [stream], 600), picks("Mix", [stream, mixed, SourceShape(shards=3)], 600)
    found = [(pick.key.shard, pick.offset) for pick in alone[:4]]
    assert found == [(19, 0), (25, 4), (2, 4), (30, 0)]
    assert [data_digest(pick.number for pick in one)[:16] for one in (alone, mixture)] == [
        "9a1dd93180325526",
        "d854800679cccd10",
    ]


def test_golden_orders():
    values = [number * 37 % 101 for number in range(1003)]
    assert indexes("Sequential", values) == list(range(1003))
    assert [data_digest(indexes(kind, values))[:16] for kind in ("Weighted", "ByLength")] == [
        "74c506ada10f9193",
        "f962ed54426a4ede",
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-4, 1e3) | st.just(0.0), min_size=1, max_size=9).filter(any))
def test_each_source_stays_within_one_sample_of_its_share(weights):
    counts, whole = Counter(), sum(map(Fraction, weights))
    for total, pick in enumerate(picks("Mix", [SourceShape(samples=5, weight=one) for one in weights], 20), 1):
        counts[pick.key.source] += 1
        assert all(abs(counts[n] - total * Fraction(weight) / whole) < 1 for n, weight in enumerate(weights))


def test_by_length_takes_each_sample_once_and_leaves_little_padding():
    lengths = random.Random(0).choices(range(1, 500), k=2003)
    order = indexes("ByLength", lengths)
    steps = [[lengths[index] for index in order[start : start + 8]] for start in range(0, 2003, 8)]
    assert sorted(order) == list(range(2003))
    assert sum(max(step) * len(step) for step in steps) < 1.05 * sum(lengths)
    assert order != indexes("ByLength", lengths, epoch=3)


def test_weighted_draws_follow_the_weights():
    counts = Counter(index % 3 for index in indexes("Weighted", [0, 1, 3] * 2000))
    assert (counts[0], counts[2] / 6000) == (0, pytest.approx(0.75, abs=0.02))
