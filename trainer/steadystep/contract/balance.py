"""Finds each worker's speed from the steps it makes, so that a slow device does not set the pace.

Every worker is given the same timings, and so reaches the same speeds with no further exchange.
"""

import math
from collections.abc import Callable, Sequence

from steadystep.contract.batch import BatchPlan

Speeds = tuple[float, ...] | None  # None deals evenly

_WINDOW_STEPS = 10
_WINDOW_SECONDS = 1.0
_MIN_STEP_SECONDS = 0.01  # below this, the timings are mostly overhead
_MIN_GAIN = 1.1
_NEARLY_EQUAL = 1.05


class Balancer:
    _costs: list[float]  # by rank, the seconds for one sample
    _steps: int
    _seconds: float

    def __init__(self, world_size: int) -> None:
        self.speeds: Speeds = None
        self._world_size = world_size
        self._start_window()

    def observe(self, shares: Sequence[int], seconds: Sequence[float], plan_for: Callable[[Speeds], BatchPlan]) -> None:
        """Take in one step. `plan_for` deals a full step at given speeds."""
        # A worker's best step of the window: noise only ever slows a step, and a slow device is slow in all.
        self._costs = [
            min(cost, taken / share) if share and taken > 0 else cost
            for cost, share, taken in zip(self._costs, shares, seconds, strict=True)
        ]
        self._steps += 1
        self._seconds += max(seconds)
        if self._steps >= _WINDOW_STEPS and self._seconds >= _WINDOW_SECONDS:
            if all(map(math.isfinite, self._costs)):
                self._reconsider(plan_for)
            self._start_window()

    def _reconsider(self, plan_for: Callable[[Speeds], BatchPlan]) -> None:
        def step_seconds(speeds: Speeds) -> float:
            return max(share * cost for share, cost in zip(plan_for(speeds).shares, self._costs, strict=True))

        measured = tuple(1 / cost for cost in self._costs)
        best = step_seconds(measured)
        if step_seconds(None) <= max(best * _NEARLY_EQUAL, _MIN_STEP_SECONDS):
            self.speeds = None
        elif step_seconds(self.speeds) >= best * _MIN_GAIN:
            self.speeds = measured

    def _start_window(self) -> None:
        self._costs = [math.inf] * self._world_size
        self._steps, self._seconds = 0, 0.0
