import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.output import check_resumable
from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import Experiment, LearningRate, SettingError

pytestmark = pytest.mark.unit

WARMUPS = st.sampled_from([{}, {"warmup_steps": 1}, {"warmup_steps": 4}, {"warmup_fraction": 0.1}])
CURVES = st.sampled_from(
    [
        *({"schedule": name} for name in ("Constant", "Linear", "Cosine")),
        {"schedule": "WarmupStableDecay", "decay_steps": 3},
    ]
)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(CURVES, WARMUPS, st.integers(8, 30), st.integers(-1, 30), st.integers(0, 30))
def test_a_run_can_be_made_longer_exactly_when_no_rate_so_far_would_change(curve, warmup, length, more, made):
    rate, made = LearningRate(peak=1, **curve, **warmup), min(made, length)
    stored, wanted = (
        Experiment(global_batch_size=1, samples=5, steps=total, learning_rate=rate) for total in (length, length + more)
    )
    one, other = ([Schedule(rate, run.steps).rate_after(step) for step in range(made)] for run in (stored, wanted))

    if more >= 0 and one == other:
        check_resumable(stored, wanted, made)
    else:
        with pytest.raises(SettingError, match=r"spec\.duration\.steps.*startFrom"):
            check_resumable(stored, wanted, made)
