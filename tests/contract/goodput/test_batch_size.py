import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.batch import plan_batch
from steadystep.contract.goodput.batch_size import (
    BatchLimits,
    choose_batch,
    efficiency,
    gain,
    goodput,
    learning_rate_factor,
    split_batch,
)
from steadystep.contract.goodput.steptime import MAX_TIMINGS, ExchangeTime, Placement, StepTimeModel, Timing, Timings

pytestmark = pytest.mark.unit

seeded = settings(derandomize=True, max_examples=100, deadline=None)
MODEL = StepTimeModel(
    pass_seconds=0.1,
    sample_seconds=0.01,
    within_node=ExchangeTime(seconds=0.1),
    across_nodes=ExchangeTime(seconds=0.2, seconds_per_worker=0.1),
    overlap=2,
)


def timing(workers=1, micro=8, seconds=1.0, steps=1):
    return Timing(workers=workers, nodes=1, micro_batch_size=micro, pass_seconds=seconds, sync_seconds=0, steps=steps)


def test_only_the_last_pass_overlaps_the_exchange():
    assert MODEL.step_seconds(Placement(1, 1), 20, accumulation_steps=3) == pytest.approx(0.9)
    assert MODEL.step_seconds(Placement(4, 1), 20) == pytest.approx(math.hypot(0.3, 0.1))
    assert MODEL.step_seconds(Placement(4, 2), 20, accumulation_steps=3) == pytest.approx(0.6 + 0.5)
    assert StepTimeModel.model_validate_json(MODEL.model_dump_json()) == MODEL


def test_timings_of_one_kind_are_averaged_by_their_steps():
    merged = Timings().merged([timing(seconds=1, steps=3), timing(workers=2)]).merged([timing(seconds=5)])

    assert merged.entries == (timing(workers=2), timing(seconds=2, steps=4))


def test_a_full_record_forgets_the_oldest_of_its_best_known_placement():
    merged = Timings().merged([timing(workers=2), *(timing(micro=micro) for micro in range(1, 101))])

    assert len(merged.entries) == MAX_TIMINGS
    assert (merged.entries[0].workers, merged.entries[-1].micro_batch_size) == (2, 100)


def test_a_larger_batch_gains_as_far_as_the_gradient_is_noisy():
    assert efficiency(300, 100, 500) == 0.5
    assert [gain(noise, 100, 400) for noise in (0, 200, 1e12)] == pytest.approx([1, 2, 4])
    rules = ("AdaScale", "AdamScale", "Linear", "SquareRoot")
    assert [learning_rate_factor(rule, 200, 100, 400) for rule in rules] == pytest.approx([2, 2**0.5, 4, 2])


@seeded
@given(st.integers(1, 500), st.integers(1, 20), st.none() | st.integers(1, 40))
def test_a_batch_is_split_as_it_will_be_dealt(size, workers, limit):
    plan = plan_batch(size, workers, limit)
    _, micro, passes = split_batch(size, workers, limit)

    assert passes == plan.accumulation_steps
    assert micro == max(plan.ranks[0])


@seeded
@given(st.integers(1, 12), st.integers(1, 2), st.integers(1, 64), st.integers(0, 400), st.integers(1, 48), st.data())
def test_the_chosen_batch_is_as_good_as_any(workers, nodes, base, more, micro, data):
    noise, placement = 10 ** data.draw(st.floats(0, 5)), Placement(workers, nodes)
    chosen = choose_batch(MODEL, placement, BatchLimits(base, base + more, micro), noise)
    every = [split_batch(size, workers, micro) for size in range(base, base + more + 1)]

    assert chosen in every
    best = max(goodput(MODEL, placement, batch, noise, base) for batch in every)
    assert goodput(MODEL, placement, chosen, noise, base) >= 0.99 * best


def test_the_batch_follows_the_noise_and_not_its_jitter():
    def sizes(noises):
        size = None
        for noise in noises:
            yield (size := choose_batch(MODEL, Placement(1, 1), BatchLimits(8, 4096), noise, size).global_size)

    assert len(set(sizes([100, 130, 75, 120, 80]))) == 1
    assert list(sizes([10, 1000, 10])) == [10, 100, 10]
