"""The golden values here are a promise to stored runs. A change that breaks them is wrong."""

import hashlib
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.order import EpochOrder, data_digest, derive_seed

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("samples", "seed", "epoch", "first"),
    [
        (10, 0, 1, [7, 4, 8, 3, 5, 9, 6, 0, 1, 2]),
        (10, 0, 2, [9, 0, 7, 4, 8, 2, 3, 1, 5, 6]),
        (10, 1, 1, [0, 6, 8, 5, 2, 3, 4, 9, 1, 7]),
        (1001, 0, 1, [517, 752, 793, 431]),
        (65536, 42, 3, [718, 30725, 33145, 54688]),
        (1000000000, 0, 1, [507725410, 126620866, 870437654, 763419082]),
        (1000000000000, 9223372036854775807, 1000000, [131264939985, 628158705311, 672960800838, 352493087204]),
    ],
)
def test_golden_orders(samples, seed, epoch, first):
    order = EpochOrder(samples, seed, epoch)

    assert [order[position] for position in range(len(first))] == first


def test_golden_whole_epoch_and_derived_seed():
    assert data_digest(EpochOrder(5000, 7, 2)) == "9822b7bf87e4b8676721f115ed8fffe0aead4708a8c0f15961b937356c777763"
    assert derive_seed("sample", 0, 1, 2) == 14127078733704449289


def test_the_digest_is_of_little_endian_uint64():
    assert data_digest([1, 258]) == hashlib.sha256(bytes([1, 0, 0, 0, 0, 0, 0, 0, 2, 1, 0, 0, 0, 0, 0, 0])).hexdigest()


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 700), st.integers(0, 2**63 - 1), st.integers(1, 1000))
def test_an_epoch_is_a_permutation_and_the_next_is_another(samples, seed, epoch):
    order = list(EpochOrder(samples, seed, epoch))

    assert sorted(order) == list(range(samples))
    assert samples < 12 or order != list(EpochOrder(samples, seed, epoch + 1))


def test_every_order_of_a_small_dataset_is_about_equally_likely():
    seen = Counter(tuple(EpochOrder(3, 0, epoch)) for epoch in range(600))

    assert len(seen) == 6
    assert sum((count - 100) ** 2 / 100 for count in seen.values()) < 20.5  # chi-squared at p = 0.001


def test_a_billion_samples_take_no_memory_and_neighbours_scatter():
    tracemalloc.start()
    order = EpochOrder(10**9, 0, 1)
    tenths = Counter(order[position] // 10**8 for position in range(2000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 20_000
    assert sum((tenths[tenth] - 200) ** 2 / 200 for tenth in range(10)) < 27.9  # chi-squared at p = 0.001
