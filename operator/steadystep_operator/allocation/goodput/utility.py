"""What a size is worth to a job under the goodput policy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from steadystep_operator.allocation.goodput.knapsack import Choices, Utilities
from steadystep_operator.allocation.ledger import Job
from steadystep_operator.allocation.topology import Counts, Mask

_PAYBACK_SECONDS = 300  # a resize must repay its cost in this time, since the next one is seldom further off
_FAIR_GPU, _SPARE_GPU = 10.0, 1e-7  # above and below what a GPU is worth to any job with a forecast


class Utility:
    """One over the square root of the time that the job has left, counting the time that a change loses.

    So a GPU goes to a job that it speeds up much, or that is near its end, and yet the longest job keeps a share.
    A job with no forecast has first call on `fair_size` replicas, and last call on more.
    """

    def __init__(self, job: Job, fair_size: int) -> None:
        self._job, self._fair_size = job, fair_size
        self.held = Counter(job.settled)
        self._held_size = len(job.settled)
        self._together, self._apart = map(np.array, job.request.forecast.speeds if job.request.forecast else ((), ()))
        self._known: dict[tuple[int, bool, int], float] = {}

    def of(self, placed: Sequence[int]) -> float:
        counts = Counter(placed)
        key = len(placed), len(counts) <= 1, (counts & self.held).total()
        if key not in self._known:
            self._known[key] = float(self._of(*(np.array([part]) for part in key))[0]) if placed else 0.0
        return self._known[key]

    def options(self, most: int, most_together: int) -> tuple[list[tuple[int, bool]], Choices]:
        """Each size up to `most`, with whether it is to be on one node. It is taken that the job keeps what it can."""
        sizes = np.array([size for size in self._job.sizes if size <= most])
        is_together = len(self.held) == 1
        together = (sizes <= most_together) | (is_together & (sizes <= self._held_size))
        on_one = self._of(sizes, together, np.minimum(sizes, max(self.held.values(), default=0)))
        as_it_lies = self._of(
            sizes, (sizes == 1) | (is_together & (sizes <= self._held_size)), np.minimum(sizes, self._held_size)
        )
        together &= on_one >= as_it_lies
        choices = list(zip(sizes.tolist(), together.tolist(), strict=True))
        return choices, Choices(sizes * self._job.gpus, np.where(together, on_one, as_it_lies))

    def _of(self, sizes: Counts, together: Mask, kept: Counts) -> Utilities:
        """`kept` is how many of the replicas it holds already."""
        if (forecast := self._job.request.forecast) is None:
            return np.asarray(_FAIR_GPU * np.minimum(sizes, self._fair_size) + _SPARE_GPU * (sizes + kept / sizes / 2))
        speeds = forecast.speeds
        speed = np.where(
            together & (sizes <= len(speeds.together)),
            self._together.take(sizes - 1, mode="clip"),
            self._apart.take(sizes - 1, mode="clip"),
        )
        left = np.maximum(forecast.steps_left / speed, 1.0)
        is_changed = (kept != sizes) | (kept != self._held_size)
        lost = is_changed * forecast.resize_seconds + forecast.start_seconds * (1 - kept / sizes)
        return np.asarray((left * (1 + lost / np.minimum(left, _PAYBACK_SECONDS))) ** -0.5)
