"""Reads what the user's loss and metric functions return."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from steadystep.contract.messages import MAX_METRIC_NAME
from steadystep.training.base.errors import Refusal

_MOST_METRICS = 256

SumAndCount = tuple[torch.Tensor, float]


@dataclass(frozen=True)
class Loss:
    """A loss with figures to log. `value` is the mean over the batch's samples or, with a `count`, the sum.

    Each metric is a mean over the batch's samples, or (sum, count).
    """

    value: Any
    count: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)


class BatchLoss(NamedTuple):
    total: torch.Tensor
    over: float  # the count
    metrics: Mapping[str, SumAndCount]

    @classmethod
    def of_nothing(cls) -> "BatchLoss":
        return cls(torch.zeros(()), 0, {})

    @classmethod
    def of(cls, result: Any, samples: int) -> "BatchLoss":
        loss = result if isinstance(result, Loss) else Loss(result)
        metrics = {} if loss.metrics is None else loss.metrics
        if not (isinstance(metrics, Mapping) and len(metrics) <= _MOST_METRICS):
            raise Refusal(f"A Loss's metrics must be a dict of at most {_MOST_METRICS} numbers, by name.")
        for name in metrics:
            if not is_metric_name(name):
                raise Refusal(
                    f"A metric's name must be 1 to {MAX_METRIC_NAME} printable characters, not {name!r:.200}."
                )
        pairs = {name: as_sum_and_count(value, samples, f"The metric {name!r}") for name, value in metrics.items()}
        detached = {name: (total.detach(), count) for name, (total, count) in pairs.items()}
        return cls(*as_sum_and_count(without_metrics(loss), samples, "The loss function"), detached)


def without_metrics(loss: Loss) -> Any:
    return loss.value if loss.count is None else (loss.value, loss.count)


def is_metric_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_METRIC_NAME and name.isprintable()


def as_sum_and_count(result: Any, samples: int, source: str) -> SumAndCount:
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
        hint = " To log more, return Loss(value, metrics={...})." * isinstance(value, Mapping)
        raise Refusal(
            f"{source} must return one number, the mean over the batch, or (sum, count). It gave {found}.{hint}"
        )
    return tensor.reshape(())
