"""The gradient noise scale, from the micro-batches of single steps (McCandlish et al. 2018, appendix A.1)."""

import math
from typing import NamedTuple

from steadystep.contract.settings import MAX_GLOBAL_BATCH_SIZE

_FEWEST_MEASUREMENTS = 4
_MEMORY = 0.3  # of the measurements so far: the noise scale changes ever more slowly as training goes on
_SHORTEST_MEMORY, _LONGEST_MEMORY = 8, 500


class Measurement(NamedTuple):
    """Of one step. A gradient here is that of a summed loss, and its count that of the samples or tokens in the sum."""

    micro_batches: int  # with a count above 0
    squares: float  # each micro-batch's squared gradient norm over its count, added up
    whole_square: float  # the squared norm of the step's gradient
    targets: float  # its count
    samples: int


class NoiseScale:
    """Averages the signal and the noise apart, since only those are unbiased, and divides last."""

    def __init__(self) -> None:
        self._measurements, self._signal, self._noise = 0, 0.0, 0.0
        self._signal_variance = 0.0  # of one measurement

    @property
    def value(self) -> float | None:
        """In samples. None until there are enough measurements."""
        if self._measurements < _FEWEST_MEASUREMENTS or self._signal + self._noise <= 0:
            return None
        noise = max(0.0, self._noise)
        # A signal that cannot be told from 0 yet would give any scale at all. It is taken to be as large as its error.
        error = math.sqrt(self._signal_variance / (2 * self._memory))
        return noise / max(self._signal, error, noise / MAX_GLOBAL_BATCH_SIZE)

    def add(self, step: Measurement) -> None:
        """Takes a step of two micro-batches or more."""
        # The spread of the micro-batches' means around the step's, each weighed by its count: so shares may be unequal.
        spread = (step.squares - step.whole_square / step.targets) / (step.micro_batches - 1)
        noise = spread * step.samples / step.targets
        signal = step.whole_square / step.targets**2 - noise / step.samples
        if math.isfinite(signal * signal):  # not so after an overflow
            self._measurements += 1
            surprise = signal - self._signal
            self._signal += surprise / self._memory
            self._signal_variance += (surprise * (signal - self._signal) - self._signal_variance) / self._memory
            self._noise += (noise - self._noise) / self._memory

    def state_dict(self) -> dict[str, float]:
        averages = {"signal": self._signal, "noise": self._noise, "signal_variance": self._signal_variance}
        return {"measurements": self._measurements, **averages}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._measurements, self._signal, self._noise = int(state["measurements"]), state["signal"], state["noise"]
        self._signal_variance = state["signal_variance"]

    @property
    def _memory(self) -> float:
        return min(max(self._measurements * _MEMORY, _SHORTEST_MEMORY), _LONGEST_MEMORY, self._measurements)
