"""Small messages, summed up along a tree of sockets and handed back down.

gloo would pass them round a ring, in a time that grows with the number of workers, and through two more threads.
"""

import contextlib
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from pydantic import BaseModel

from steadystep.contract.batch import cut_share

FAN_OUT = 10  # three levels hold 1,111 workers. A wider tree is slower, as a parent serves its children in turn
_POLL_SECONDS = 0.02
_LENGTH_BYTES = 4

Part = TypeVar("Part", bound=BaseModel)
Result = TypeVar("Result", bound=BaseModel)
T = TypeVar("T")


class Invitation(BaseModel):
    """Where a worker waits for its parent."""

    host: str
    port: int
    token: str


def children_of(rank: int, size: int) -> list[int]:
    """A subtree is a run of ranks that starts at its root, so parts are merged in the order of the ranks."""
    subtree = range(size)
    while True:
        branches = cut_share(subtree[1:], -(-(len(subtree) - 1) // FAN_OUT))
        if subtree.start == rank:
            return [branch.start for branch in branches]
        subtree = next(branch for branch in branches if rank in branch)


class MessageTree:
    """Raises OSError if a peer is lost. `check` is called while it waits, and may end the wait by raising."""

    def __init__(self, host: str, check: Callable[[], None]) -> None:
        self._check = check
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.invitation = Invitation(host=host, port=self._listener.getsockname()[1], token=secrets.token_hex(8))
        self._parent: socket.socket | None = None
        self._children: list[socket.socket] = []

    def connect(self, rank: int, invitations: Sequence[Invitation], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._listener:
            for child in (invitations[rank] for rank in children_of(rank, len(invitations))):
                self._children.append(_prompt(socket.create_connection((child.host, child.port), seconds)))
                self._send(self._children[-1], child.token.encode(), deadline)
            if rank:
                self._listener.settimeout(_POLL_SECONDS)
                self._parent = _prompt(self._patiently(self._listener.accept, deadline)[0])
                if self._receive(self._parent, deadline) != self.invitation.token.encode():
                    raise ConnectionError("a stranger has connected in the place of a worker")

    def reduce(
        self,
        own: Part,
        merge: Callable[[Sequence[Part]], Part],
        conclude: Callable[[Part], Result],
        kind: type[Result],
        seconds: float,
    ) -> Result:
        deadline = time.monotonic() + seconds
        parts = [own.model_validate_json(self._receive(child, deadline)) for child in self._children]
        merged = merge([own, *parts]) if parts else own
        if self._parent is None:
            result = conclude(merged)
            self._send_down(result.model_dump_json().encode(), deadline)
            return result
        self._send(self._parent, merged.model_dump_json().encode(), deadline)
        text = self._receive(self._parent, deadline)
        self._send_down(text, deadline)
        return kind.model_validate_json(text)

    def close(self) -> None:
        for own in filter(None, (self._listener, self._parent, *self._children)):
            with own, contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)  # a forked process may hold it too

    def _send_down(self, text: bytes, deadline: float) -> None:
        for child in self._children:
            self._send(child, text, deadline)

    def _send(self, peer: socket.socket, text: bytes, deadline: float) -> None:
        rest = memoryview(len(text).to_bytes(_LENGTH_BYTES) + text)
        while rest:
            rest = rest[self._patiently(peer.send, deadline, rest) :]

    def _receive(self, peer: socket.socket, deadline: float) -> bytes:
        """Neighbours take turns, so whatever has arrived belongs to this message."""
        data = bytearray()
        while len(data) < _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES]):
            if not (piece := self._patiently(peer.recv, deadline, 2**16)):
                raise ConnectionError("Connection closed by peer")
            data += piece
        return bytes(data[_LENGTH_BYTES:])

    def _patiently(self, call: Callable[..., T], deadline: float, *arguments: object) -> T:
        while True:
            try:
                return call(*arguments)
            except TimeoutError:
                self._check()
                if time.monotonic() > deadline:
                    raise


def _prompt(peer: socket.socket) -> socket.socket:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.settimeout(_POLL_SECONDS)
    return peer
