import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.batch import cut_share, plan_batch

pytestmark = pytest.mark.unit

layouts = given(st.integers(1, 5000), st.integers(1, 70), st.none() | st.integers(1, 300), st.booleans())
seeded = settings(derandomize=True, deadline=None, max_examples=300)


@seeded
@layouts
def test_the_shares_add_up_and_no_pass_is_empty_or_over_the_limit(samples, workers, limit, fixed):
    plan = plan_batch(samples, workers, limit, fixed_cuts=fixed)

    passes = [offsets for rank in range(workers) for offsets in plan.micro_batches(rank)]
    assert [offset for offsets in passes for offset in offsets] == list(range(samples))
    assert all(1 <= len(offsets) <= (limit or samples) for offsets in passes)
    assert [number for numbers in plan.micro_batch_numbers() for number in numbers] == list(range(len(passes)))


@seeded
@layouts
def test_work_is_dealt_evenly_in_the_fewest_passes(samples, workers, limit, fixed):
    plan = plan_batch(samples, workers, limit, fixed_cuts=fixed)

    loads = [len(sizes) for sizes in plan.ranks] if fixed else plan.shares
    assert max(loads) - min(loads) <= 1
    assert (plan.accumulation_steps - 1) * (limit or samples) * workers < samples


@seeded
@given(st.integers(1, 5000), st.integers(1, 70), st.integers(1, 300))
def test_fixed_cuts_are_the_same_at_any_size(samples, workers, limit):
    dealt = plan_batch(samples, workers, limit, fixed_cuts=True)

    assert sum(dealt.ranks, ()) == plan_batch(samples, 1, limit, fixed_cuts=True).ranks[0]


@pytest.mark.parametrize(
    ("batch", "micro", "workers", "accumulation"),
    [(1024, 16, 8, 8), (1024, 16, 16, 4), (1024, 16, 64, 1), (48, 8, 2, 3), (48, 8, 6, 1)],
)
def test_accumulation_counts_all_nodes(batch, micro, workers, accumulation):
    assert plan_batch(batch, workers, micro).ranks == ((micro,) * accumulation,) * workers


def test_uneven_shares_and_idle_workers():
    assert plan_batch(100, 3, 16).ranks == ((12, 11, 11), (11, 11, 11), (11, 11, 11))
    assert plan_batch(2, 4, 16).ranks == ((1,), (1,), (), ())
    assert cut_share(range(10, 15), 2) == [range(10, 12), range(12, 14), range(14, 15)]
