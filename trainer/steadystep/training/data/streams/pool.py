"""Reads shards in other processes, or with none in this one."""

import gc
import multiprocessing
import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait

import torch

from steadystep.contract.data.streams import ShardKey
from steadystep.training.base.errors import Refusal
from steadystep.training.data.loading import follow_parent
from steadystep.training.data.streams.reading import Chunk, ShardReader, UnreadableShard

Answer = tuple[int, Chunk | Exception]  # with the ticket of its request


class ReaderPool:
    def __init__(self, reader: ShardReader, processes: int) -> None:
        self._reader, self.size = reader, processes
        self._processes: list[tuple[multiprocessing.process.BaseProcess, Connection]] = []
        self._homes: dict[ShardKey, int] = {}
        self._answers: deque[Answer] = deque()

    def start(self) -> None:
        context = multiprocessing.get_context("fork")
        while len(self._processes) < self.size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._reader, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append((process, ours))

    def ask(self, ticket: int, key: ShardKey, start: int, end: int) -> None:
        if not self._processes:
            self._answers.append((ticket, _answer(self._reader, key, start, end)))
            return
        if key not in self._homes:
            loads = Counter(self._homes.values())
            self._homes[key] = min(range(self.size), key=loads.__getitem__)
        self._processes[self._homes[key]][1].send((ticket, key, start, end))

    def answers(self, *, block: bool) -> Iterator[Answer]:
        while self._answers:
            yield self._answers.popleft()
        connections = [connection for _, connection in self._processes]
        ends = [process.sentinel for process, _ in self._processes] if block else []
        while connections and (ready := wait([*connections, *ends], None if ends else 0)):
            try:
                if not (arrived := [one.recv() for one in connections if one in ready]):
                    raise EOFError
            except (EOFError, OSError):
                raise UnreadableShard("A process that reads shards has died, perhaps for lack of memory.") from None
            yield from arrived
            ends = []

    def drop(self, key: ShardKey) -> None:
        self._reader.close(key)
        if (home := self._homes.pop(key, None)) is not None:
            self._processes[home][1].send((None, key, 0, 0))

    def close(self) -> None:
        for process, connection in self._processes:
            process.kill()
            process.join()
            connection.close()
        self._processes, self._homes = [], {}


def _answer(reader: ShardReader, key: ShardKey, start: int, end: int) -> Chunk | Exception:
    """A failure matters only if the job gets as far as needing those samples."""
    try:
        return reader.read(key, start, end)
    except (UnreadableShard, Refusal) as error:
        return error


def _serve(reader: ShardReader, connection: Connection) -> None:
    follow_parent()
    gc.freeze()  # or a collection would write to every page that it shares with the worker
    torch.set_num_threads(1)
    os.environ.update(RANK="0", WORLD_SIZE="1")  # for a dataset that would give only its rank's part
    outbox = queue.SimpleQueue[Answer]()

    def send() -> None:
        """A full pipe must not stop the reading."""
        while True:
            connection.send(outbox.get())

    threading.Thread(target=send, daemon=True).start()
    while True:
        ticket, key, start, end = connection.recv()
        if ticket is None:
            reader.close(key)
        else:
            outbox.put((ticket, _answer(reader, key, start, end)))
