import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.goodput.fitting import fit
from steadystep.contract.goodput.steptime import ExchangeTime, Placement, StepTimeModel, Timing, Timings

pytestmark = pytest.mark.unit

TRUTH = StepTimeModel(
    pass_seconds=0.05,
    sample_seconds=0.01,
    within_node=ExchangeTime(seconds=0.04, seconds_per_worker=0.01),
    across_nodes=ExchangeTime(seconds=0.4, seconds_per_worker=0.02),
    overlap=3,
)


def fitted(*seen):
    """To exact timings at these (workers, nodes, micro-batch)."""
    return fit(
        Timings().merged(
            Timing(
                workers=workers,
                nodes=nodes,
                micro_batch_size=micro,
                pass_seconds=TRUTH.compute_seconds(micro),
                sync_seconds=max(
                    0, TRUTH.step_seconds(Placement(workers, nodes), micro) - TRUTH.compute_seconds(micro)
                ),
            )
            for workers, nodes, micro in seen
        )
    )


def test_a_few_timings_give_the_times_of_sizes_never_seen():
    model = fitted((1, 1, 64), (2, 1, 32), (4, 1, 16), (8, 2, 8), (8, 2, 64), (16, 4, 16))

    for step in ((Placement(3, 1), 5, 1), (Placement(3, 3), 5, 1), (Placement(40, 10), 100, 2)):
        assert model.step_seconds(*step) == pytest.approx(TRUTH.step_seconds(*step), rel=0.01)


def test_what_has_not_been_seen_looks_worth_trying():
    model = fitted((1, 1, 64))
    alone, together, apart = (model.step_seconds(Placement(*where), 64) for where in ((1, 1), (8, 1), (8, 2)))

    assert fitted() is None
    assert alone == pytest.approx(TRUTH.compute_seconds(64))
    assert together == pytest.approx(alone)
    assert alone < apart < 1.2 * alone


timings = st.builds(
    Timing,
    workers=st.integers(1, 2**20),
    nodes=st.integers(1, 3),
    micro_batch_size=st.integers(1, 2**24),
    pass_seconds=st.floats(1e-9, 1e7),
    sync_seconds=st.floats(0, 1e7),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(timings, min_size=1, max_size=6))
def test_any_timings_give_a_model_in_which_more_work_takes_no_less_time(entries):
    model = fit(Timings().merged(entries))

    assert 0 < model.step_seconds(Placement(2, 2), 1) <= model.step_seconds(Placement(64, 2), 1000) < float("inf")
