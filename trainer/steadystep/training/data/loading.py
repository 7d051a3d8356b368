"""Fetches micro-batches, in this process or ahead of time in others."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from steadystep.contract.order import EpochOrder, sample_seed
from steadystep.contract.timeline import StepSpan
from steadystep.training.base.errors import Refusal
from steadystep.training.data.inline_tensors import send_small_tensors_inline
from steadystep.training.data.seeding import seed_generators

Collate = Callable[[list[Any]], Any]

_MAX_PROCESSES = 256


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


class Fetcher:
    """Reads samples from a dataset, each under its own seed, and collates them."""

    def __init__(self, dataset: Any, collate: Collate | None, seed: int) -> None:
        self._dataset = dataset
        self._collate = collate or default_collate
        self._seed = seed

    def over(self, dataset: Any) -> "Fetcher":
        return Fetcher(dataset, self._collate, self._seed)

    def in_training_order(self, request: FetchRequest) -> MicroBatch:
        order = EpochOrder(len(self._dataset), self._seed, request.epoch)
        return self.fetch([order[position] for position in request.positions], request.epoch)

    def fetch(self, indexes: Sequence[int], epoch: int) -> MicroBatch:
        samples = []
        for index in indexes:
            seed_generators(sample_seed(self._seed, epoch, index))
            samples.append(self._dataset[index])
        return MicroBatch(indexes, self._collate(samples) if samples else None)


def loader_processes(wanted: int | None, device: torch.device) -> int:
    if wanted is None:
        return 0 if sys.platform != "linux" else 2 if device.type == "cuda" else 1
    if not isinstance(wanted, int) or not 0 <= wanted <= _MAX_PROCESSES:
        raise Refusal(f"loader_workers must be a whole number from 0 to {_MAX_PROCESSES}. It is {wanted!r}.")
    return wanted


class Loader:
    """Serves a stream of requests. Its processes live on when `serve` swaps the stream for another."""

    def __init__(self, fetcher: Fetcher, processes: int, *, pin_memory: bool) -> None:
        self._fetcher = fetcher
        self._requests: Iterator[FetchRequest] = iter(())
        self._serial = 0
        self._prefetched: Iterator[tuple[int, MicroBatch]] | None = None
        if processes:
            self._prefetched = iter(
                DataLoader(
                    _Prefetcher(fetcher),
                    batch_size=None,
                    sampler=self._numbered_requests(),
                    collate_fn=_unchanged,
                    num_workers=processes,
                    pin_memory=pin_memory,
                    worker_init_fn=_set_up_process,
                    multiprocessing_context="fork",  # a script needs no __main__ guard, its dataset no pickling
                    generator=torch.Generator(),
                )
            )

    def serve(self, requests: Iterator[FetchRequest]) -> None:
        self._requests = requests
        self._serial += 1

    def take(self) -> MicroBatch:
        if self._prefetched is None:
            return self._fetcher.in_training_order(next(self._requests))
        return next(answer for serial, answer in self._prefetched if serial == self._serial)

    def close(self) -> None:
        self._prefetched = None  # dropping the iterator stops its processes

    def _numbered_requests(self) -> Iterator[tuple[int, FetchRequest]]:
        # Never ends: a DataLoader stops its processes when its sampler does.
        while True:
            yield self._serial, next(self._requests, FetchRequest(0, range(0)))


class _Prefetcher(Dataset[tuple[int, MicroBatch]]):
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    def __getitem__(self, numbered: tuple[int, FetchRequest]) -> tuple[int, MicroBatch]:
        return numbered[0], self._fetcher.in_training_order(numbered[1])


def _unchanged(answer: Any) -> Any:
    return answer


def _set_up_process(_: int) -> None:
    send_small_tensors_inline()
    _follow_parent()


def _follow_parent() -> None:
    """Outlive a SIGTERM to the parent's process group, as its last step needs data; never outlive the parent."""
    os.setpgid(0, 0)
    # Errors in the dataset travel to the parent. What is left to print here is only that the parent has died.
    sys.excepthook = lambda *_: None

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
