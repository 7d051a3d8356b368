"""Reads and collates the samples of one micro-batch, as torch's DataLoader would."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from steadystep.contract.data.orders import Order, epoch_order
from steadystep.contract.order import sample_seed
from steadystep.contract.settings import Experiment
from steadystep.contract.timeline import StepSpan
from steadystep.training.data.seeding import CPU, generator_states, generators_preserved, seed_generators

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class FetchRequest:
    epoch: int
    positions: range  # in the epoch's order; empty for a step in which this worker has no sample

    @classmethod
    def within(cls, span: StepSpan, offsets: range) -> "FetchRequest":
        return cls(span.epoch, range(span.start + offsets.start, span.start + offsets.stop))


class MicroBatch(NamedTuple):
    indexes: Sequence[int]  # those that were really fetched
    batch: Any
    size: int  # the samples that are in the batch: a collate function may drop some, or all


class Fetcher:
    """Reads samples from a dataset, each under its own seed, and collates them."""

    def __init__(
        self, dataset: Any, collate: Collate | None, seed: int, order: tuple[Experiment, Sequence[int]] | None = None
    ) -> None:
        """`order` is what `epoch_order` needs, for the training data."""
        self.dataset, self._collate, self._seed = dataset, collate, seed
        self._order_of = order
        self._order: tuple[int, Order] | None = None  # of the epoch that was last asked for
        # A subclass that overrides only __getitem__ does not mean to be passed over.
        nearest: Mapping[str, Any] = next(
            (vars(kind) for kind in type(dataset).__mro__ if _GETTERS & vars(kind).keys()), {}
        )
        self._reads_batches = bool(nearest.get("__getitems__"))
        self._draws = False  # from the global generators, in __getitems__
        self._rows_are_samples = True  # until the collate function is seen to lay a batch out otherwise

    def over(self, dataset: Any) -> "Fetcher":
        return Fetcher(dataset, self._collate, self._seed)

    def in_training_order(self, request: FetchRequest) -> MicroBatch:
        assert self._order_of is not None
        (experiment, values), epoch = self._order_of, request.epoch
        if request.positions and (self._order is None or self._order[0] != epoch):
            self._order = epoch, epoch_order(experiment, epoch, values)
        indexes = [self._order[1][position] for position in request.positions] if self._order else []
        # A sample that is drawn twice is augmented in two ways.
        is_drawn = experiment.order is not None and experiment.order.kind == "Weighted"
        return self.fetch(indexes, epoch, request.positions if is_drawn else indexes)

    def for_probe(self, positions: range) -> MicroBatch:
        return self.in_training_order(FetchRequest(1, positions))

    def forget_probe(self) -> None:
        """The next one reads its samples anew."""

    def sample(self, index: int, epoch: int) -> Any:
        seed_generators(sample_seed(self._seed, epoch, index))
        return self.dataset[index]

    def fetch(self, indexes: Sequence[int], epoch: int, seeds: Sequence[int] | None = None) -> MicroBatch:
        """Each sample is read under its own of the `seeds`, by default its index."""
        if not indexes:
            return MicroBatch(indexes, None, 0)
        return self.collated(indexes, self._read(indexes, epoch, seeds or indexes))

    def collated(self, indexes: Sequence[int], samples: Any) -> MicroBatch:
        if self._collate is None:
            return MicroBatch(indexes, default_collate(samples), len(indexes))
        is_list = isinstance(samples, list)
        if is_list and all(sample is None for sample in samples):
            return MicroBatch(indexes, None, 0)  # a smaller share must not fail where the whole batch would not
        given = list(samples) if is_list else None
        if (batch := self._collate(samples)) is None:
            return MicroBatch(indexes, None, 0)
        return MicroBatch(indexes, batch, self._kept(self._collate, given, batch) if given else len(indexes))

    def _read(self, indexes: Sequence[int], epoch: int, seeds: Sequence[int]) -> Any:
        if self._reads_batches and not self._draws:
            seed_generators(sample_seed(self._seed, epoch, seeds[0]))
            before = generator_states(CPU)
            samples = self.dataset.__getitems__(list(indexes))
            # What is drawn for a sample must not depend on its neighbours, which change with the job's size.
            self._draws = isinstance(samples, list) and generator_states(CPU) != before
            if not self._draws:
                return samples
        samples = []
        for index, seed in zip(indexes, seeds, strict=True):
            seed_generators(sample_seed(self._seed, epoch, seed))
            samples += self.dataset.__getitems__([index]) if self._reads_batches else [self.dataset[index]]
        return samples

    def _kept(self, collate: Collate, samples: list[Any], batch: Any) -> int:
        """A batch with fewer rows has lost samples if twice the samples give twice the rows. Or its rows are time."""
        rows = _rows(batch)
        if self._rows_are_samples and rows is not None and rows < len(samples):
            with generators_preserved(CPU):
                try:
                    self._rows_are_samples = _rows(collate(samples * 2)) == 2 * rows
                except Exception:  # it has used its samples up
                    return min(len(samples), max(rows, sum(sample is not None for sample in samples)))
            return rows if self._rows_are_samples else len(samples)
        return len(samples)


_GETTERS = {"__getitem__", "__getitems__"}


def _rows(batch: Any) -> int | None:
    """The length of its first tensor."""
    return next((len(array) for array in _arrays(batch) if array.ndim), None)


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray) and not getattr(value, "is_nested", False):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)
