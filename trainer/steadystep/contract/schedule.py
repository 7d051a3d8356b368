"""The learning rate as a function of the step alone."""

import math
from fractions import Fraction

from steadystep.contract.settings import LearningRate, SettingError


class Schedule:
    def __init__(self, settings: LearningRate, total_steps: int) -> None:
        self._settings = settings
        self._total = total_steps
        self.warmup_steps = _warmup_steps(settings, total_steps)
        remaining = total_steps - self.warmup_steps
        if remaining < 0:
            raise SettingError(
                "spec.learningRate.warmupSteps",
                f"a warm-up of {self.warmup_steps} steps is longer than the run's {total_steps}",
            )
        self._decay_steps = settings.decay_steps or remaining
        if self._decay_steps > remaining:
            raise SettingError(
                "spec.learningRate.decaySteps",
                f"a decay of {self._decay_steps} steps is longer than the {remaining} that follow the warm-up",
            )

    def rate_after(self, steps: float) -> float:
        """The rate that step `steps + 1` uses."""
        peak, final = self._settings.peak, self._settings.final
        if steps < self.warmup_steps:
            return peak * steps / self.warmup_steps
        if self._settings.schedule == "Constant":
            return peak
        steps_left = self._total - steps
        if steps_left <= 0:
            return final
        if steps_left >= self._decay_steps:
            return peak
        left = steps_left / self._decay_steps
        match self._settings.schedule:  # mypy misses the return of a schedule that has no case
            case "Linear":
                return final + (peak - final) * left
            case "Cosine" | "WarmupStableDecay":
                return final + (peak - final) * ((1 - math.cos(math.pi * left)) / 2)


def known_warmup_steps(settings: LearningRate | None, total_steps: int | None) -> int | None:
    """The warm-up's length, unless it is a fraction of a length that is not known yet."""
    if settings is None:
        return 0
    if total_steps is not None:
        return Schedule(settings, total_steps).warmup_steps
    return None if settings.warmup_fraction else settings.warmup_steps or 0


def _warmup_steps(settings: LearningRate, total_steps: int) -> int:
    if settings.warmup_fraction:
        # In decimal, as the user wrote it: 0.07 * 100 is a little over 7 in binary.
        return math.ceil(Fraction(str(settings.warmup_fraction)) * total_steps)
    return settings.warmup_steps or 0
