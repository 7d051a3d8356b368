from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import Experiment, LearningRate, SettingError
from steadystep.contract.timeline import Timeline

pytestmark = pytest.mark.unit


def schedule(name, total=100, **fields):
    return Schedule(LearningRate(schedule=name, **{"peak": 1, **fields}), total)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("Constant", {"warmup_steps": 10}, {0: 0, 5: 0.5, 10: 1, 100: 1}),
        ("Linear", {"peak": 1e-3}, {0: 1e-3, 40: 6e-4, 100: 0}),
        ("Linear", {"warmup_steps": 20, "final": 0.5}, {10: 0.5, 20: 1, 60: 0.75, 100: 0.5}),
        ("Cosine", {}, {0: 1, 25: (1 + 0.5**0.5) / 2, 50: 0.5, 100: 0, 150: 0, 200: 0}),
        (
            "WarmupStableDecay",
            {"warmup_steps": 4, "decay_steps": 30, "final": 0.2},
            {1: 0.25, 70: 1, 80: 0.8, 100: 0.2},
        ),
    ],
)
def test_known_values(name, fields, expected):
    assert {steps: schedule(name, **fields).rate_after(steps) for steps in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("fraction", "total", "steps"), [(0.07, 100, 7), (0.1, 101, 11), (1e-9, 10, 1), (0, 10, 0)])
def test_a_fraction_of_warm_up_rounds_up(fraction, total, steps):
    assert schedule("Cosine", total, warmup_fraction=fraction).warmup_steps == steps


@pytest.mark.parametrize(
    ("fields", "field"),
    [({"warmup_steps": 101}, "warmupSteps"), ({"warmup_steps": 50, "decay_steps": 51}, "decaySteps")],
)
def test_a_schedule_that_does_not_fit_the_run_is_refused(fields, field):
    with pytest.raises(SettingError, match=field):
        schedule("WarmupStableDecay", **fields)


@settings(derandomize=True)
@given(
    st.sampled_from(["Linear", "Cosine", "WarmupStableDecay"]),
    st.integers(0, 50),
    st.integers(0, 50),
    st.integers(1, 50),
)
def test_a_schedule_rises_once_and_ends_exactly_with_the_run(name, warmup, stable, decay):
    total, decay_steps = warmup + stable + decay, decay if name == "WarmupStableDecay" else None
    curve = schedule(name, total, final=0.1, warmup_steps=warmup, decay_steps=decay_steps)
    rates = [curve.rate_after(steps) for steps in range(total + 1)]

    assert all(a < b for a, b in pairwise(rates[: warmup + 1]))
    assert all(a >= b for a, b in pairwise(rates[warmup:]))
    assert rates[warmup] == 1
    assert rates[-2] > rates[-1] == 0.1


@settings(derandomize=True)
@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_steps_tile_each_epoch(samples, batch, epochs, drop_last):
    drop_last = drop_last and samples >= batch
    timeline = Timeline(Experiment(global_batch_size=batch, epochs=epochs, drop_last=drop_last), samples)
    spans = [timeline.span(step) for step in range(1, timeline.total_steps + 1)]

    kept = samples - samples % batch if drop_last else samples
    taken = [(span.epoch, span.start + offset) for span in spans for offset in range(span.size)]
    assert taken == [(epoch + 1, position) for epoch in range(epochs) for position in range(kept)]
    assert all(
        timeline.samples_after(n) == sum(span.size for span in spans[:n]) for n in (0, len(spans) // 2, len(spans))
    )
