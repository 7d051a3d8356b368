"""A process group whose every wait can be given up.

It is built from torch's backends and never registered with torch.distributed, so one can be dropped and another made
without touching global state.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pydantic import BaseModel, ConfigDict

from steadystep.contract import env
from steadystep.training.base import torch_private
from steadystep.training.base.errors import GroupBroken
from steadystep.training.comm import nccl
from steadystep.training.comm.message_tree import Invitation, MessageTree, Part, Result

_GLOO_POLL = timedelta(milliseconds=20)
_NCCL_POLL_SECONDS = 1e-4
_CHUNK_BYTES = 64 * 2**20
_FEW_WORKERS, _WORTH_NOT_COPYING = 8, 2**20


class P2POp(NamedTuple):
    data: torch.Tensor  # on the host
    peer: int
    tag: int


class _Texts(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    texts: list[bytes]


def _joined(parts: Sequence[_Texts]) -> _Texts:
    return _Texts(texts=[text for part in parts for text in part.texts])


class Group:
    """Tensors on the device travel by NCCL on CUDA and by gloo on the CPU. Those on the host always travel by gloo."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        host: str | None,
        revoked: Callable[[], bool],
        *,
        exchanges: bool = False,
    ) -> None:
        """Blocks until all have connected. `host` is the address to listen on, or None to let gloo choose.

        `exchanges` says that an all-to-all will be used. One worker that says so is enough.
        """
        self.rank, self.size, self.device = rank, size, device
        self._host, self._revoked = host, revoked
        self._tree: MessageTree | None = None
        self._unconnected: MessageTree | None = None
        self._timeouts = env.timeouts(os.environ)
        self._timeout = timedelta(seconds=self._timeouts.collective)
        self._backends: dict[str, Any] = {}
        self._in_flight: list[tuple[Any, bool]] = []
        self._fault: str | None = None
        self.was_given_up = False
        if size == 1:
            return
        self._backends["cpu"] = self._gloo(dist.PrefixStore("cpu", store), host)
        try:
            # NCCL would wait for a worker whose GPU does not work. Its fingerprint will give that one away.
            on_gpus, will_exchange = self.gather(torch.tensor([device.type == "cuda", exchanges])).T
            if on_gpus.all():
                with torch.cuda.device(device):
                    self._connect_devices(dist.PrefixStore("cuda", store), device, bool(will_exchange.any()))
        except BaseException:
            self.close()
            raise

    @classmethod
    def alone(cls, device: torch.device) -> "Group":
        return cls(dist.HashStore(), 0, 1, device, None, lambda: False)

    def invite(self) -> Invitation | None:
        """For `connect_tree`. None if this worker's address is not known, or the tree is there already."""
        if self.size == 1 or self._tree or not self._host:
            return None
        try:
            self._unconnected = MessageTree(self._host, self._check)
        except OSError as error:
            raise GroupBroken(str(error)) from None
        return self._unconnected.invitation

    def connect_tree(self, invitations: Sequence[Invitation | None]) -> None:
        """Collective. From here on, small messages go by the tree, if every worker has an invitation."""
        if self._unconnected and all(invitations):
            try:
                self._unconnected.connect(self.rank, list(filter(None, invitations)), self._timeouts.rendezvous)
            except OSError as error:
                raise GroupBroken(str(error)) from None
            self._tree, self._unconnected = self._unconnected, None

    def reduce(
        self, own: Part, merge: Callable[[Sequence[Part]], Part], conclude: Callable[[Part], Result], kind: type[Result]
    ) -> Result:
        """What `conclude` makes of all workers' parts, merged in the order of their ranks."""
        if self.size == 1:
            return conclude(own)
        if self._fault:
            raise GroupBroken(self._fault)
        if self._tree is None:
            texts = self.gather_bytes(own.model_dump_json().encode())
            return conclude(merge(list(map(own.model_validate_json, texts))))
        try:
            return self._tree.reduce(own, merge, conclude, kind, self._timeouts.collective)
        except OSError as error:
            raise GroupBroken(str(error)) from None

    def start_sum(self, tensor: torch.Tensor) -> None:
        self._start("allreduce", tensor, [tensor], self._patient(dist.AllreduceOptions()))

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        options = self._patient(dist.BroadcastOptions())
        options.rootRank = source
        self._start("broadcast", tensor, [tensor], options)

    def start_gather(self, row: torch.Tensor) -> torch.Tensor:
        """Returns a tensor that will hold every rank's row."""
        if self.size == 1:
            return row.unsqueeze(0)
        rows = row.new_empty((self.size, *row.shape))
        self._start("allgather", row, [list(rows.unbind())], [row], self._patient(torch_private.AllgatherOptions()))
        return rows

    def start_exchange(self, outgoing: torch.Tensor, incoming: torch.Tensor, senders: Sequence[bool]) -> None:
        """Each of the senders sends outgoing[r] to rank r. `incoming` gets a row from each, in rank order."""
        rows_from, rows_to = list(map(int, senders)), [int(senders[self.rank])] * self.size
        self.start_all_to_all(outgoing[: sum(rows_to)], incoming, rows_to, rows_from)

    def start_all_to_all(
        self, outgoing: torch.Tensor, incoming: torch.Tensor, rows_to: list[int], rows_from: list[int]
    ) -> None:
        self._start(
            "alltoall_base", outgoing, incoming, outgoing, rows_from, rows_to, self._patient(dist.AllToAllOptions())
        )

    def gather_into(self, rows: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        """As `gather`, but it may use the memory of `rows`."""
        if rows.is_cuda or self.size > _FEW_WORKERS or row.nbytes < _WORTH_NOT_COPYING:
            rows = self.start_gather(row)
            self.wait()
            return rows
        rows[self.rank].copy_(row)
        for rank, part in enumerate(rows):  # gloo's own gather copies everything twice
            self.start_broadcast(part, rank)
        self.wait()
        return rows

    def gather(self, row: torch.Tensor) -> torch.Tensor:
        """Of a few numbers on the host."""
        if self._tree:
            data = bytearray(b"".join(self.gather_bytes(row.numpy().tobytes())))
            return torch.frombuffer(data, dtype=row.dtype).view(self.size, *row.shape)
        rows = self.start_gather(row)
        self.wait()
        return rows

    def gather_bytes(self, data: bytes) -> list[bytes]:
        if self._tree:
            return self.reduce(_Texts(texts=[data]), _joined, lambda everyone: everyone, _Texts).texts
        lengths = self.gather(torch.tensor([len(data)])).flatten().tolist()
        rows = self.gather(torch.frombuffer(bytearray(data.ljust(max(1, *lengths))), dtype=torch.uint8))
        return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]

    def broadcast_bytes(self, data: memoryview | None, source: int) -> memoryview:
        length = int(self.gather(torch.tensor([len(data or b"")]))[source])
        buffer = data or memoryview(bytearray(length))
        for chunk in torch.frombuffer(buffer, dtype=torch.uint8).split(_CHUNK_BYTES):
            self.start_broadcast(chunk, source)
            self.wait()
        return buffer

    def send_and_receive(self, outgoing: Sequence[P2POp], incoming: Sequence[P2POp]) -> None:
        """Send and receive between pairs of workers, all at once."""
        if not outgoing and not incoming:
            return
        gloo = self._backends["cpu"]
        try:
            works = [gloo.recv([data], peer, tag) for data, peer, tag in incoming]
            works += [gloo.send([data], peer, tag) for data, peer, tag in outgoing]
        except RuntimeError as error:
            raise GroupBroken(str(error)) from None
        self._in_flight.append((_Waiter(works, gloo, self._timeout), False))
        self.wait()

    def wait(self) -> None:
        """For all operations that were started."""
        if self._fault:
            raise GroupBroken(self._fault)
        try:
            while self._in_flight:
                work, on_cuda = self._in_flight[0]
                while not _is_done(work, on_cuda):
                    self._check()
                if on_cuda:
                    nccl.check(self._backends["cuda"])
                del self._in_flight[0]
        except RuntimeError as error:
            work = None  # the traceback must not hold the sockets
            raise GroupBroken(str(error)) from None

    def give_up(self, reason: str) -> None:
        """From any thread: end the wait that is under way, and every later one."""
        self._fault, self.was_given_up = reason, True

    def close(self) -> None:
        """Let go of the sockets, which is how peers hear of it."""
        for tree in filter(None, (self._tree, self._unconnected)):
            tree.close()
        if "cuda" in self._backends:
            nccl.abort_in_background(self._backends["cuda"])
        held: list[Any] = [self._in_flight, *self._backends.values()]
        self._backends, self._in_flight = {}, []
        # Freeing a backend takes 20 ms. It also waits for its operations, and those may be waiting for a frozen peer.
        threading.Thread(target=held.clear, daemon=bool(held[0])).start()

    def _check(self) -> None:
        if self._fault or self._revoked():
            raise GroupBroken(self._fault or "the coordinator revoked this generation")

    def _connect_devices(self, store: dist.Store, device: torch.device, exchanges: bool) -> None:
        """NCCL connects at the first operation of a kind. Better now than in the middle of a step."""
        self._backends["cuda"] = nccl.open_backend(store, self.rank, self.size, self._host, self._timeouts)
        self.start_sum(torch.zeros(1, device=device))
        self.wait()
        if exchanges:
            outgoing, incoming = torch.zeros((2, self.size, 1), device=device)
            self.start_exchange(outgoing, incoming, [True] * self.size)
            self.wait()

    def _start(self, operation: str, tensor: torch.Tensor, *arguments: Any) -> None:
        if self.size == 1:
            return
        try:
            self._in_flight.append((getattr(self._backends[tensor.device.type], operation)(*arguments), tensor.is_cuda))
        except RuntimeError as error:
            self._fault = str(error)  # for `wait` to raise: this may be running inside the user's backward pass

    def _gloo(self, store: dist.Store, host: str | None) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        timeout = timedelta(seconds=self._timeouts.rendezvous)
        return gloo(store, self.rank, self.size, torch_private.gloo_options(host, timeout) if host else timeout)

    def _patient(self, options: Any) -> Any:
        options.timeout = self._timeout
        return options


class _Waiter:
    """A timed wait for one of gloo's sends or receives would close its connection, so a thread waits without one."""

    def __init__(self, works: list[Any], backend: Any, limit: timedelta) -> None:
        self._outcome: futures.Future[None] = futures.Future()
        threading.Thread(target=self._wait_for, args=(works, backend, limit), daemon=True).start()

    def is_completed(self) -> bool:
        return self._outcome.done()

    def wait(self, timeout: timedelta = _GLOO_POLL) -> bool:
        if futures.wait([self._outcome], timeout.total_seconds()).done:
            self._outcome.result()
        return self._outcome.done() and self._outcome.exception() is None

    def _wait_for(self, works: list[Any], _kept_alive: Any, limit: timedelta) -> None:
        try:
            for work in works:
                work.wait(limit)
        except RuntimeError as error:
            self._outcome.set_exception(RuntimeError(str(error)))  # with no traceback, which would hold the sockets
        else:
            self._outcome.set_result(None)


def _is_done(work: Any, on_cuda: bool) -> bool:
    if on_cuda:
        # A timed wait would abort an NCCL communicator, so poll.
        if not work.is_completed():
            time.sleep(_NCCL_POLL_SECONDS)
            return False
    else:
        try:
            return bool(work.wait(_GLOO_POLL))
        except RuntimeError:
            if not work.is_completed():
                return False
    work.wait()  # raises if it failed
    return True
