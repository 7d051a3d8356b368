"""The orders that a script can choose for a map-style dataset."""

import hashlib
from array import array
from typing import Any, Literal

import numpy as np
import torch

from steadystep.contract.settings import DataOrder
from steadystep.training.base.errors import Refusal


class Order:
    """Not for scripts to subclass."""

    _kind: Literal["Sequential", "Weighted", "ByLength"]
    _values = array("q")
    _draws: int | None = None

    def _describe(self, dataset_length: int) -> tuple[DataOrder, int]:
        """With the samples in an epoch."""
        if self._kind != "Sequential" and len(self._values) != dataset_length:
            raise Refusal(f"{self._kind} has {len(self._values)} values, but the dataset has {dataset_length} samples.")
        digest = hashlib.sha256(self._values).hexdigest()[:16] if self._values else ""
        return DataOrder(kind=self._kind, digest=digest), self._draws or dataset_length


class Sequential(Order):
    """The dataset's own order, in every epoch."""

    _kind = "Sequential"


class Weighted(Order):
    """Draws with replacement, in proportion to the weights. An epoch has `samples` draws, or one for each weight."""

    _kind = "Weighted"

    def __init__(self, weights: Any, samples: int | None = None) -> None:
        numbers = _numbers(weights, "Weighted's weights")
        if not numbers.any():
            raise Refusal("Weighted's weights are all 0.")
        if samples is not None and not (isinstance(samples, int) and samples > 0):
            raise Refusal(f"Weighted's samples must be a whole number above 0, not {samples!r}.")
        # Whole numbers, whose sums are the same on any machine. Coarse ones, as are the weights' last bits.
        scaled = np.maximum(np.rint(numbers / numbers.max() * 2**30), numbers > 0).astype(np.int64)
        self._values, self._draws = array("q", scaled.cumsum().tobytes()), samples


class ByLength(Order):
    """Each step has samples of about one length, so that batches need little padding."""

    _kind = "ByLength"

    def __init__(self, lengths: Any) -> None:
        numbers = _numbers(lengths, "ByLength's lengths")
        self._values = array("q", np.unique(numbers, return_inverse=True)[1].astype(np.int64).tobytes())


def _numbers(values: Any, name: str) -> np.ndarray[Any, Any]:
    try:
        listed = values.detach().cpu().double() if isinstance(values, torch.Tensor) else values
        numbers = np.asarray(listed if hasattr(listed, "__array__") else list(listed)).astype(np.float64)
    except (TypeError, ValueError):
        numbers = np.zeros((0, 0))
    if numbers.ndim != 1 or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise Refusal(f"{name} must be one finite number for each sample, none below 0.")
    return numbers
