"""An agent without workers: it speaks the protocol on a loopback address, and follows every generation at once."""

import contextlib
import socket
import threading
from collections.abc import Iterator

from steadystep.contract.env import AGENT_PORT
from steadystep.contract.messages import Exit, Generation, Progress, Report, Resize, decode, encode

HEARTBEAT_SECONDS = 0.25


def progress(step: int, **figures: object) -> Progress:
    sizes = {"world_size": 2, "micro_batch_size": 13, "accumulation_steps": 4}
    return Progress(
        step=step, total_steps=100, samples=step * 100, **{"learning_rate": 3e-4, "loss": 2.5, **sizes, **figures}
    )


class ScriptedAgent:
    def __init__(self, name: str, host: str, token: str) -> None:
        self.name = name
        self.report = Report(phase="ready", store_port=1)
        self.generations: list[Generation] = []
        self.differs: str | None = None  # why it is turned away once it has a seat
        self._token = token
        self._listener = socket.create_server((host, AGENT_PORT))
        self._connection: socket.socket | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=work) for work in (self._serve, self._beat)]
        for thread in self._threads:
            thread.start()

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.fileno() >= 0

    def say(self, **changes: object) -> None:
        with self._lock:
            self.report = Report.model_construct(**dict(self.report) | changes)  # unchecked, so that it can be wrong
            self.send(encode(self.report))

    def resume(self, step: int, **changes: object) -> None:
        """As a main worker that came with no state, and has taken up this step. `changes` are in the same report."""
        before_any_step = progress(step, learning_rate=None, loss=None)
        self.say(**{"progress": before_any_step, "resumed_from": step, **changes})

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Meanwhile it sends no heartbeat and greets no new connection. Only the caller can make it speak."""
        with self._lock:
            yield

    def send(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._connection:
                self._connection.sendall(data)

    def close(self) -> None:
        self._closed.set()
        for one in (self._listener, self._connection):
            with contextlib.suppress(OSError):
                if one:
                    one.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            self.say()

    def _serve(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(OSError, ValueError):
                connection, _ = self._listener.accept()
                with connection, connection.makefile("rb") as lines:
                    if decode(lines.readline()).token == self._token:
                        self._connection = connection
                        self.say()
                        while not self._closed.is_set():
                            self._follow(decode(lines.readline()))

    def _follow(self, generation: Generation) -> None:
        before = self.generations[-1] if self.generations else None
        if before and before.number >= generation.number:
            return
        self.generations.append(generation)
        seated = any(seat.name == self.name for seat in generation.seats)
        if self.report.exit or not (seated or self.report.holds_state):
            return
        if generation.halt or not seated:
            # A worker joins the generation that halts it. One that left from an earlier one would look like a fault.
            number = generation.number if seated else self.report.generation
            self.say(phase="left", generation=number, holds_state=False, exit=Exit(code=0))
            return
        if self.differs:
            refusal = Exit(code=2, message=self.differs, turned_away=True)
            self.say(phase="forming", generation=generation.number, exit=refusal)
            return
        resizes = self.report.resizes
        if before and self.report.holds_state:
            resize = Resize(
                generation=generation.number,
                cause=generation.cause,
                after_step=self.report.progress.step if self.report.progress else 0,
                from_world_size=len(before.seats),
                to_world_size=len(generation.seats),
                pause_seconds=0.25,
            )
            resizes += (resize,)
        is_main = generation.seats[0].name == self.name
        self.say(phase="training", generation=generation.number, holds_state=True, is_main=is_main, resizes=resizes)
