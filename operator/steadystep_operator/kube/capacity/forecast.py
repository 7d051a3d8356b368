"""What the goodput policy is told of a job, from the figures in its status."""

from statistics import median

from steadystep_operator.allocation.goodput.speeds import speeds
from steadystep_operator.allocation.snapshot import Forecast
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.strategies import strategy_of

_REFRESH_SECONDS = 30  # each new forecast costs an allocation
_START_SECONDS = 30  # for a new pod to be ready
_UNMEASURED_PAUSE_SECONDS = {"InPlace": 2, "Relaunch": 20}
_PAUSES_CONSIDERED = 5


class Forecaster:
    def __init__(self) -> None:
        self._forecast: Forecast | None = None
        self._made_for: tuple[int, int] | None = None
        self._time = 0.0

    def forecast(self, seen: Observation, most_on_a_node: int) -> Forecast | None:
        """`most_on_a_node` is in replicas."""
        is_stale = self._made_for != (seen.group.wanted, most_on_a_node) or seen.now >= self._time + _REFRESH_SECONDS
        if is_stale or self._forecast is None:
            self._forecast = _forecast(seen, most_on_a_node)
            self._made_for, self._time = (seen.group.wanted, most_on_a_node), seen.now
        return self._forecast


def _forecast(seen: Observation, most_on_a_node: int) -> Forecast | None:
    spec, status = seen.job.spec, seen.status
    is_expected = seen.group.wanted and strategy_of(spec).reports_progress
    if status.step_time is None or status.work_left is None or not is_expected:
        return None
    pauses = [resize.pause_seconds for resize in status.resizes[-_PAUSES_CONSIDERED:]]
    return Forecast(
        speeds(
            status.step_time,
            spec.batch_limits(),
            status.noise_scale or 0,
            most_replicas=seen.group.wanted,
            workers_per_replica=spec.workers_per_replica,
            most_on_a_node=most_on_a_node,
        ),
        steps_left=status.work_left,
        resize_seconds=median(pauses or [_UNMEASURED_PAUSE_SECONDS[spec.resize_strategy]]),
        start_seconds=_START_SECONDS,
    )
