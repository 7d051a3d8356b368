import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.goodput.adaptive_timeline import AdaptiveTimeline
from steadystep.contract.settings import Adaptive, Experiment

pytestmark = pytest.mark.unit


@settings(derandomize=True, deadline=None)
@given(samples=st.integers(4, 90), drop_last=st.booleans(), length=st.integers(1, 60), data=st.data())
def test_epochs_are_taken_in_order_whatever_the_batches_and_the_run_ends_on_its_length(
    samples, drop_last, length, data
):
    adaptive = Adaptive(max_global_batch_size=40)
    experiment = Experiment(global_batch_size=4, steps=length, drop_last=drop_last, adaptive=adaptive)
    timeline, step, seen, epoch, position = AdaptiveTimeline(experiment, samples), 0, 0, 1, 0
    while step < timeline.total_steps:
        step += 1
        if position == samples or (drop_last and samples - position < timeline.batch):
            epoch, position = epoch + 1, 0
        span = timeline.span(step)
        assert (span.epoch, span.start, span.size) == (epoch, position, min(timeline.batch, samples - position))
        position, seen = position + span.size, seen + span.size

        batch = data.draw(st.just(timeline.batch) | st.integers(4, timeline.limits.largest))
        timeline.advance(data.draw(st.floats(0, 100)), batch)
        stored, timeline = timeline.state_dict(), AdaptiveTimeline(experiment, samples)
        timeline.load_state_dict(stored)
        assert timeline.samples_after(step) == seen
    assert step <= length == timeline.progress
