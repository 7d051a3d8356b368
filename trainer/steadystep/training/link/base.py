"""A worker's tie to whoever decides its membership."""

import os
import signal
import threading
from abc import ABC, abstractmethod
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from steadystep.contract import env
from steadystep.contract.messages import Generation, LastStep, Report
from steadystep.training.base import torch_private
from steadystep.training.base.errors import Refusal
from steadystep.training.base.validation import check_launch
from steadystep.training.comm.group import Group


class Link(ABC):
    """Brings a worker the generations, and takes its reports away."""

    generation: Generation | None = None  # the newest heard of
    elastic = True  # whether another generation can follow
    relaunches = False  # whether that takes another process, which knows only what is on storage
    last_step: LastStep | None = None

    def __init__(self) -> None:
        self.report = Report()
        self.stopping = False
        self.timeouts = env.timeouts(os.environ)
        self.lock = threading.RLock()  # over the report: checkpoints, heartbeats and watchdogs have threads
        self._interrupted = False
        self._prepared: tuple[Generation, Generation] | None = None
        self._handlers_before: dict[signal.Signals, Any] = {}
        self.catch_signals()

    @property
    def newest_number(self) -> int:
        return self.generation.number if self.generation else 0

    @property
    def must_stop(self) -> bool:
        """By a signal, or because the job is being paused."""
        return self.stopping or (self.generation is not None and self.generation.halt)

    def update(self, changes: Report) -> None:
        """Take over the fields that `changes` was given."""
        with self.lock:
            self.report = self.report.updated(changes)

    def catch_signals(self) -> None:
        """SIGTERM and a first Ctrl-C let the step finish and be saved."""
        if threading.current_thread() is threading.main_thread() and not self._handlers_before:
            self._handlers_before[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_sigterm)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._handlers_before[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_sigint)

    def restore_signals(self) -> None:
        while self._handlers_before and threading.current_thread() is threading.main_thread():
            number, handler = self._handlers_before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def is_given_up(self) -> bool:
        """Whether the coordinator has revoked the generation that this worker is in."""
        if self._prepared and self._prepared[0].number == self.report.generation:
            return self.is_revoked(self._prepared[0])
        return self.generation is not None and 0 < self.report.generation <= self.generation.revoked

    def prepare(self, present: Generation, coming: Generation) -> None:
        """This worker trains on in its present generation while the coming one's group is made."""
        if self._prepared is None or self._prepared[0].number != present.number:
            self._prepared = present, coming

    def is_revoked(self, generation: Generation) -> bool:
        """If only joiners are lost before the members have gone over to their group, the old one is still sound."""
        if (newest := self.generation) is None or not newest.revokes(generation):
            return False
        present, coming = self._prepared or (newest, newest)
        is_spared = present.number == generation.number and newest.revoked == coming.number
        return not (is_spared and present.members <= newest.members and not coming.members <= newest.members)

    def leave(self) -> NoReturn:
        self.update(Report(phase="left"))
        if self._interrupted and not self.elastic:
            raise KeyboardInterrupt
        # Any other launcher has only the exit code to tell it that training is unfinished.
        raise SystemExit(0 if self.elastic else 128 + signal.SIGTERM)

    @abstractmethod
    def rank_in(self, generation: Generation) -> int | None: ...

    @abstractmethod
    def connect(self, generation: Generation, rank: int, device: torch.device, *, exchanges: bool) -> Group:
        """Raises GroupBroken if the generation does not come together."""

    @abstractmethod
    def wait_for_generation(self, after: int, seconds: float) -> Generation | None:
        """The newest generation, once it is newer than `after`. None on a stop, or when the time is up."""

    def _on_sigterm(self, *_: object) -> None:
        self.stopping = True

    def _on_sigint(self, *_: object) -> None:
        self.stopping = self._interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(2, b"steadystep: stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.\n")


class FixedLink(Link):
    """Under plain `python` or torchrun: one generation, of the size that the environment gives."""

    elastic = False

    def __init__(self, seat: tuple[int, int] | None = None) -> None:
        """`seat` is the rank and the size that a framework has settled on; not all of them set torchrun's env."""
        check_launch()
        super().__init__()
        self.generation = Generation(number=1, seats=(), cause="start")
        self._rank, self._size = seat or (int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))

    def rank_in(self, generation: Generation) -> int:
        return self._rank if self._size > 1 else 0

    def connect(self, generation: Generation, rank: int, device: torch.device, *, exchanges: bool) -> Group:
        if self._size == 1:
            return Group.alone(device)
        if "MASTER_ADDR" not in os.environ:
            raise Refusal(f"WORLD_SIZE is {self._size}, but MASTER_ADDR is not set. Start the script with torchrun.")
        self._store = torch_private.default_store() if dist.is_initialized() else _launcher_store()
        # A store can outlive a restart by torchrun, and a script can make several runs.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        run = self._store.add(f"steadystep/{attempt}/runs/{rank}", 1)
        host = "127.0.0.1" if os.environ["MASTER_ADDR"] in ("127.0.0.1", "localhost") and self._is_alone() else None
        store = dist.PrefixStore(f"steadystep/{attempt}/{run}", self._store)
        return Group(store, rank, self._size, device, host, lambda: False, exchanges=exchanges)

    def wait_for_generation(self, after: int, seconds: float) -> Generation | None:
        return None if after else self.generation

    def _is_alone(self) -> bool:
        return int(os.environ.get("LOCAL_WORLD_SIZE", self._size)) == self._size


def _launcher_store() -> dist.Store:
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store
