"""The samples that the main worker has read and not yet given out."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from steadystep.contract.data.streams import Pick, ShardKey, block_size
from steadystep.training.base.errors import Refusal
from steadystep.training.data.streams.pool import ReaderPool
from steadystep.training.data.streams.reading import Chunk
from steadystep.training.data.streams.sources import Source

_CHUNK = 32  # samples that are worth a request
Checks = dict[ShardKey, tuple[int, int]]  # how far each open shard has been planned, and its checksum there


@dataclass
class _Buffer:
    ticket: int
    known: int  # samples that have arrived, or were passed over
    asked: int
    samples: dict[int, tuple[bytes, int]] = field(default_factory=dict)
    length: int | None = None
    failure: Exception | None = None
    to_check: tuple[int, int] | None = None


class Buffers:
    """The `Shards` of a planner."""

    def __init__(self, sources: Sequence[Source], pool: ReaderPool, has_changed: Callable[[ShardKey], None]) -> None:
        self._sources, self._pool, self._has_changed = sources, pool, has_changed
        self._blocks = [block_size(source.shape) for source in sources]
        self._buffers: dict[int, _Buffer] = {}  # by ticket, so that a late answer finds none
        self._by_key: dict[ShardKey, _Buffer] = {}
        self._tickets = itertools.count()
        self.checks: Checks = {}
        self.taken: dict[Pick, bytes] = {}
        self.ends: list[tuple[int, int, int, int]] = []  # the lengths that the planner has learnt

    def start_over(self, checks: Checks) -> None:
        """From a position that it has not read up to."""
        self.keep(())
        self.checks = dict(checks)

    def keep(self, shards: Iterable[tuple[ShardKey, int]]) -> None:
        """Only these, each of which has had so many samples taken. They are read ahead."""
        wanted = dict(shards)
        for key in self._by_key.keys() - wanted.keys():
            del self._buffers[self._by_key.pop(key).ticket]
            self._pool.drop(key)
        self.checks = {key: check for key, check in self.checks.items() if key in wanted}
        for key, taken in wanted.items():
            block = self._blocks[key.source]
            buffer = self._by_key.get(key) or self._open(key, max(0, taken - 1) // block * block)
            target = taken + block + (2 * _CHUNK if self._pool.size else 0)
            if target >= buffer.asked + _CHUNK:
                self._ask(key, buffer, target)
        self._receive(block=False)

    def count(self, key: ShardKey, most: int) -> int:
        buffer = self._await(key, most)
        count = min(most, buffer.known if buffer.length is None else buffer.length)
        if count < most:
            self.ends.append((*key, count))
        if last := buffer.samples.get(count - 1):
            self.checks[key] = count, last[1]
        return count

    def take(self, pick: Pick) -> None:
        if self._sources[pick.key.source].shards is None:
            return
        if (sample := self._await(pick.key, pick.offset + 1).samples.pop(pick.offset, None)) is None:
            raise self._ends_early(pick.key)
        self.taken[pick] = sample[0]

    def _ends_early(self, key: ShardKey) -> Refusal:
        name = self._sources[key.source].name_of(key.shard)
        return Refusal(f"The stream's {name} has changed: it now ends before the place that the run had come to.")

    def _open(self, key: ShardKey, start: int) -> _Buffer:
        buffer = _Buffer(next(self._tickets), start, start, to_check=self.checks.get(key))
        self._buffers[buffer.ticket] = self._by_key[key] = buffer
        return buffer

    def _ask(self, key: ShardKey, buffer: _Buffer, end: int) -> None:
        if buffer.length is None and buffer.failure is None:
            self._pool.ask(buffer.ticket, key, buffer.asked, end)
            buffer.asked = end

    def _await(self, key: ShardKey, count: int) -> _Buffer:
        buffer = self._by_key.get(key) or self._open(key, 0)
        count = max(count, buffer.to_check[0]) if buffer.to_check else count
        if buffer.asked < count:
            self._ask(key, buffer, max(count, buffer.asked + (_CHUNK if self._pool.size else 1)))
        while buffer.known < count and buffer.length is None:
            if buffer.failure:
                raise buffer.failure
            self._receive(block=True)
        if buffer.to_check:
            (end, checksum), buffer.to_check = buffer.to_check, None
            if buffer.length is not None and buffer.length < end:
                raise self._ends_early(key)
            if buffer.samples.get(end - 1, (b"", None))[1] != checksum:
                self._has_changed(key)
        return buffer

    def _receive(self, *, block: bool) -> None:
        for ticket, answer in self._pool.answers(block=block):
            if (buffer := self._buffers.get(ticket)) is None or buffer.failure or buffer.length is not None:
                continue
            if isinstance(answer, Chunk):
                buffer.samples.update(enumerate(answer.samples, answer.start))
                buffer.known, buffer.length = answer.start + len(answer.samples), answer.length
            else:
                buffer.failure = answer
