"""The link of a worker that an agent has started."""

import contextlib
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from steadystep.contract import env
from steadystep.contract.messages import Generation, Hello, Report, Stop, decode, encode
from steadystep.training.base.errors import GroupBroken
from steadystep.training.comm.group import Group
from steadystep.training.link.base import Link

_PROGRESS_SECONDS = 0.1  # progress alone is sent no more often than this
_SIGNAL_POLL_SECONDS = 0.1

T = TypeVar("T")


class ElasticLink(Link):
    def __init__(self, report: Report | None = None) -> None:
        """Given a `report` to carry on from, the store that it names is already being served."""
        super().__init__()
        self.first_generation: Generation | None = None
        self._member, self.host = os.environ[env.MEMBER], os.environ[env.HOST]
        self._local_rank = int(os.environ["LOCAL_RANK"])
        self._workers = int(os.environ["LOCAL_WORLD_SIZE"])
        self._news = threading.Condition()
        self._sent: Report | None = None
        if report:
            self.report = report
        elif self._local_rank == 0:
            # Every member can host a rendezvous, so none is special. Each generation uses its first member's store.
            self._store = serve_store(self.host)
            self.report = Report(store_port=self._store.port)
        port, secret = os.environ[env.AGENT].split(":")
        self._socket = socket.create_connection(("127.0.0.1", int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(encode(Hello(token=secret, local_rank=self._local_rank, pid=os.getpid())))
        for task in (self._listen, self._beat):
            threading.Thread(target=task, daemon=True).start()

    def update(self, changes: Report) -> None:
        super().update(changes)
        if changes.model_fields_set != {"progress"}:
            self._send()

    def _send(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            self._sent = self.report
            self._socket.sendall(encode(self.report.updated(Report(stopping=self.stopping))))

    def rank_in(self, generation: Generation) -> int | None:
        names = [seat.name for seat in generation.seats]
        return names.index(self._member) * self._workers + self._local_rank if self._member in names else None

    def wait_for_generation(self, after: int, seconds: float) -> Generation | None:
        deadline = time.monotonic() + seconds
        with self._news:
            while not (self.generation and self.generation.number > after):
                remaining = deadline - time.monotonic()
                if self.stopping or remaining <= 0:
                    return None
                self._news.wait(min(remaining, _SIGNAL_POLL_SECONDS))
            return self.generation

    def connect(self, generation: Generation, rank: int, device: torch.device, *, exchanges: bool) -> Group:
        size, revoked = len(generation.seats) * self._workers, functools.partial(self.is_revoked, generation)
        return self.meet(
            generation, lambda store: Group(store, rank, size, device, self.host, revoked, exchanges=exchanges)
        )

    def meet(self, generation: Generation, action: Callable[[dist.Store], T]) -> T:
        """Act on the generation's store. Raises GroupBroken if that fails, or the generation is revoked meanwhile."""
        results: list[T] = []
        errors: list[str] = []
        timeout = timedelta(seconds=self.timeouts.rendezvous)

        def act() -> None:
            first, alone = generation.seats[0], len(generation.seats) * self._workers == 1
            try:
                store = None if alone else dist.TCPStore(first.host, first.store_port, timeout=timeout)
                results.append(action(dist.PrefixStore(str(generation.number), store or dist.HashStore())))
            except (RuntimeError, ValueError) as error:
                errors.append(str(error))
            with self._news:
                self._news.notify_all()

        # A rendezvous cannot be interrupted, so it gets a thread that can be left behind.
        threading.Thread(target=act, daemon=True).start()
        with self._news:
            self._news.wait_for(lambda: results or errors or self.is_revoked(generation))
        if results:
            return results[0]
        raise GroupBroken(errors[0] if errors else "the coordinator revoked this generation")

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._socket.makefile("rb"):
                message = decode(line)
                with self._news:
                    if isinstance(message, Generation):
                        self.generation, self.first_generation = message, self.first_generation or message
                    self.stopping |= isinstance(message, Stop)
                    self._news.notify_all()
        os.kill(os.getpid(), signal.SIGKILL)  # the agent is dead, so the job has written this replica off

    def _beat(self) -> None:
        last_beat = time.monotonic()
        while True:
            time.sleep(_PROGRESS_SECONDS)
            if self.report is not self._sent or time.monotonic() - last_beat >= self.timeouts.heartbeat:
                self._send()
                last_beat = time.monotonic()


def serve_store(host: str) -> dist.TCPStore:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
