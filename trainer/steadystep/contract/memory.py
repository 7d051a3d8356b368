"""The memory that a worker needs for a model's state. Activations come on top."""

from typing import NamedTuple

from steadystep.contract.settings import Sharding

HOLDERS = 2  # of each parameter's optimizer state, under Optimizer


class StateSize(NamedTuple):
    """Of the whole model, in bytes."""

    weights: float
    gradients: float
    optimizer: float

    def for_each_worker(self, sharding: Sharding, workers: int) -> float:
        """If the parameters divide evenly."""
        if sharding == "Full":
            return sum(self) / workers
        share = min(1, HOLDERS / workers) if sharding == "Optimizer" else 1
        return self.weights + self.gradients + share * self.optimizer


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.{1 if size >= 2**30 else 3}f} GiB"
