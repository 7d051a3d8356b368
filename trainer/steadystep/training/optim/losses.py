"""Reads what the user's loss and metric functions return."""

import math
from typing import Any

import torch

from steadystep.training.base.errors import Refusal


def as_sum_and_count(result: Any, samples: int, source: str) -> tuple[torch.Tensor, float]:
    """Turn a mean over `samples`, or a (sum, count) pair, into the pair."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    value, count = result if is_pair else (result, samples)
    value, count = _scalar(value, source), float(_scalar(count, source) if is_pair else samples)
    if not (math.isfinite(count) and count >= 0):
        raise Refusal(f"{source} returned a count of {count}. It must be zero or more.")
    if not count:
        return torch.zeros(()), 0  # nothing to learn from, and a mean over nothing would be NaN
    if is_pair:
        return value, count
    return value.double() * samples, count


def _scalar(value: Any, source: str) -> torch.Tensor:
    try:
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        tensor = None
    if tensor is None or tensor.numel() != 1:
        found = type(value).__name__ if tensor is None else f"a tensor of shape {tuple(tensor.shape)}"
        raise Refusal(f"{source} must return one number, the mean over the batch, or (sum, count). It gave {found}.")
    return tensor.reshape(())
