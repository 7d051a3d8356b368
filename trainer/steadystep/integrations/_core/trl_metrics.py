"""What TRL's trainers log and count, as figures of whole steps.

TRL gathers from all processes in each micro-batch. That counts fillers, and fails where the sizes differ.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from steadystep.integrations._core.patching import patched

_TOKENS = "num_tokens"


class StepMetrics:
    """For each micro-batch, `set_aside` and `add`. Then `gather` before the vote, and `commit` after it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # Held here, since another thread may save them while the trainer's are set aside.
        self._unlogged: dict[str, list[float]] = trainer._metrics["train"]
        self._tokens: int = trainer._total_train_tokens
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # weighed value, and weight

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[dict[str, list[float]]]:
        """Gives what TRL records meanwhile, which is of this process alone."""
        own: dict[str, list[float]] = defaultdict(list)
        with (
            patched(self._trainer, _metrics={**self._trainer._metrics, "train": own}, _total_train_tokens=0),
            patched(self._trainer.accelerator, gather=lambda value: value),
        ):
            yield own

    def add(self, own: dict[str, list[float]], weight_of: Callable[[str], int], tokens: int) -> None:
        """`weight_of` says what a metric is the mean over, in this micro-batch."""
        for name, values in own.items():
            sums = self._sums[name]  # even for a filler: all processes need the same names
            if name == _TOKENS:
                sums[0] += tokens
            elif weight := weight_of(name):
                sums[0] += weight * sum(values) / len(values)
                sums[1] += weight

    def gather(self) -> None:
        """Collective."""
        if names := sorted(self._sums):
            accelerator = self._trainer.accelerator
            own = torch.tensor([self._sums[name] for name in names], dtype=torch.float64, device=accelerator.device)
            self._sums.update(zip(names, accelerator.reduce(own, "sum").tolist(), strict=True))

    def commit(self) -> None:
        for name, (total, weight) in self._sums.items():
            if name == _TOKENS:
                self._trainer._total_train_tokens += round(total)
                self._unlogged[name] = [self._trainer._total_train_tokens]
            else:
                self._unlogged[name].append(total / weight if weight else 0.0)
        self._tokens = self._trainer._total_train_tokens
        self._sums.clear()

    def state_dict(self) -> dict[str, Any]:
        unlogged = {name: [*values] for name, values in self._unlogged.copy().items()}
        return {"tokens": self._tokens, "unlogged": unlogged}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._tokens = self._trainer._total_train_tokens = stored["tokens"]
        self._unlogged.clear()
        self._unlogged.update({name: [*values] for name, values in stored["unlogged"].items()})
