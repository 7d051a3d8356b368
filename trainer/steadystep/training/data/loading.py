"""Fetches micro-batches, in this process or ahead of time in others."""

import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from steadystep.training.base.errors import Refusal
from steadystep.training.data.fetching import Fetcher, FetchRequest, MicroBatch
from steadystep.training.data.inline_tensors import send_small_tensors_inline

_MAX_PROCESSES = 256


@dataclass(frozen=True)
class LoaderOptions:
    """As torch's DataLoader means them."""

    num_workers: int = 0
    worker_init_fn: Callable[[int], object] | None = None
    prefetch_factor: int | None = None
    timeout: float = 0
    multiprocessing_context: Any = "fork"  # a script needs no __main__ guard, its dataset no pickling
    persistent_workers: bool = True
    sets_epoch: bool = False  # calls the dataset's `set_epoch`, as Accelerate's loaders do

    def __post_init__(self) -> None:
        if not isinstance(self.num_workers, int) or not 0 <= self.num_workers <= _MAX_PROCESSES:
            raise Refusal(
                f"loader_workers must be a whole number from 0 to {_MAX_PROCESSES}. It is {self.num_workers!r}."
            )

    @classmethod
    def of(cls, loader: Any, *, sets_epoch: bool) -> "LoaderOptions":
        return cls(
            loader.num_workers,
            loader.worker_init_fn,
            loader.prefetch_factor,
            loader.timeout,
            loader.multiprocessing_context or "fork",
            loader.persistent_workers,
            sets_epoch,
        )


class Loader:
    """Serves a stream of requests. Its processes live on when `serve` swaps the stream for another."""

    def __init__(self, fetcher: Fetcher, options: LoaderOptions, *, pin_memory: bool) -> None:
        self._fetcher, self._options, self._pin_memory = fetcher, options, pin_memory
        self._requests: Iterator[FetchRequest] = iter(())
        self._serial = 0
        self._prefetched: Iterator[tuple[int, MicroBatch]] | None = None

    def start(self) -> None:
        """Its processes, unless they run. They see the dataset as it is now."""
        if (options := self._options).num_workers and self._prefetched is None:
            loader = DataLoader(
                _Prefetcher(self._fetcher, sets_epoch=options.sets_epoch),
                batch_size=None,
                sampler=self._numbered_requests(),
                collate_fn=_Pickled,
                num_workers=options.num_workers,
                pin_memory=self._pin_memory,
                timeout=options.timeout,
                worker_init_fn=functools.partial(_set_up_process, options.worker_init_fn),
                multiprocessing_context=options.multiprocessing_context,
                generator=torch.Generator(),
                prefetch_factor=options.prefetch_factor,
            )
            self._prefetched = iter(loader)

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


def set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch - 1)  # the frameworks count from 0


class _Prefetcher(Dataset[tuple[int, MicroBatch]]):
    def __init__(self, fetcher: Fetcher, *, sets_epoch: bool) -> None:
        self.fetcher, self._sets_epoch, self._epoch = fetcher, sets_epoch, 0

    def __getitem__(self, numbered: tuple[int, FetchRequest]) -> tuple[int, MicroBatch]:
        serial, request = numbered
        if self._sets_epoch and request.positions and request.epoch != self._epoch:
            self._epoch = request.epoch
            set_epoch(self.fetcher.dataset, request.epoch)
        return serial, self.fetcher.in_training_order(request)


class _Pickled:
    """Arrives as what it holds. Left to the queue's own thread, an error in pickling would reach nobody."""

    def __init__(self, answer: object) -> None:
        try:
            self._data = bytes(ForkingPickler.dumps(answer))
        except Exception as error:
            raise Refusal(f"A batch cannot be sent from a loader process: {error}. Load without processes.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkingPickler.loads, (self._data,)


def _set_up_process(users_own: Callable[[int], object] | None, number: int) -> None:
    send_small_tensors_inline()
    follow_parent()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.fetcher.dataset)  # the user's, as they expect
    if users_own:
        users_own(number)


def follow_parent() -> None:
    """Outlive a SIGTERM to the parent's process group, as its last step needs data; never outlive the parent."""
    os.setpgid(0, 0)
    # Errors in the dataset travel to the parent. What is left to print here is only that the parent has died.
    sys.excepthook = lambda *_: None

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
