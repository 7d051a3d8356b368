"""The order of streams and mixtures: a function of the seed and of the shards' lengths, which are learnt on the way.

An epoch's shards are shuffled, and SLOTS of them are open at a time. The open ones give a sample in turn, and one that
ends makes way for the next. Each is shuffled within blocks, so three numbers say how far it has come.
"""

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from steadystep.contract.order import EpochOrder, derive_seed, shuffled
from steadystep.contract.settings import DataOrder, Experiment, SettingError, SourceShape
from steadystep.contract.timeline import Timeline

SLOTS = 16
MAX_SOURCES, MAX_SHARDS, MAX_SHARD_SAMPLES = 1000, 10**7, 10**9
POSITION_EVERY = 256  # steps, between two lines of the log that hold the position


def _block_order(size: int, *numbers: int) -> list[int]:
    return shuffled(size, derive_seed("block", *numbers))


class ShardKey(NamedTuple):
    source: int
    epoch: int
    shard: int


class Pick(NamedTuple):
    """A sample. That of a map-style source has the shard 0, and its index for an offset."""

    key: ShardKey
    offset: int

    @property
    def number(self) -> int:
        """What stands for it in a digest. In decimal, its source, shard and offset can be read off."""
        return (self.key.source * MAX_SHARDS + self.key.shard) * MAX_SHARD_SAMPLES + self.offset


class Shards(Protocol):
    def count(self, key: ShardKey, most: int) -> int:
        """Its length, or `most` if it is no shorter."""

    def take(self, pick: Pick) -> None: ...


class Cursor(BaseModel):
    """How far one source has come."""

    epoch: int = 1
    in_epoch: int = 0
    given: int = 0  # since step 1
    opened: int = 0  # of the epoch's shards
    turn: int = 0
    slots: list[list[int]] = []  # a shard, the samples taken from it, and where its block ends


class Position(BaseModel):
    version: int = 1
    steps: int = 0
    cursors: list[Cursor]

    @classmethod
    def first(cls, order: DataOrder) -> "Position":
        return cls(cursors=[Cursor() for _ in order.sources])

    @property
    def samples(self) -> int:
        return sum(cursor.given for cursor in self.cursors)


def block_size(source: SourceShape) -> int:
    return max(1, -(-source.shuffle_buffer // min(SLOTS, source.shards or 1)))


class Planner:
    """Moves a position on, a step at a time."""

    def __init__(self, experiment: Experiment, position: Position, shards: Shards) -> None:
        assert experiment.order is not None
        self._experiment, self._order, self.position, self._shards = experiment, experiment.order, position, shards
        shares = [Fraction(source.weight) for source in self._order.sources]
        common = math.lcm(*(share.denominator for share in shares))
        self._weights = [int(share * common) for share in shares]
        self._block_order = functools.lru_cache(maxsize=2 * SLOTS * len(shares))(_block_order)
        self._shuffle = functools.lru_cache(maxsize=2 * len(shares))(self._epoch_order)

    def next_step(self) -> tuple[int, list[Pick]] | None:
        """Its epoch and its samples. None if the job's epochs are over."""
        step = self._of_mixture() if self._order.kind == "Mix" else self._of_stream()
        if step:
            self.position.steps += 1
            for pick in step[1] if self._order.kind != "Mix" else ():
                self.position.cursors[pick.key.source].given += 1
        return step

    def open_shards(self, source: int, ahead: int) -> Iterator[tuple[ShardKey, int]]:
        """Each with the samples taken from it; then those that fill the slots next, and `ahead` more."""
        cursor, count = self.position.cursors[source], self._order.sources[source].shards or 0
        yield from ((ShardKey(source, cursor.epoch, shard), taken) for shard, taken, _ in cursor.slots)
        unfilled = 0 if cursor.opened else min(SLOTS, count)
        for place in range(cursor.opened, cursor.opened + unfilled + min(ahead, count)):
            epoch = cursor.epoch + place // count
            if self._order.kind == "Mix" or epoch <= (self._experiment.epochs or epoch):
                yield ShardKey(source, epoch, self._shuffle(source, epoch)[place % count]), 0

    def _of_stream(self) -> tuple[int, list[Pick]] | None:
        experiment, (cursor,) = self._experiment, self.position.cursors
        batch, declared = experiment.global_batch_size, experiment.samples
        while True:
            picks: list[Pick] = []
            while len(picks) < batch and (pick := self._next_of(0)):
                picks.append(pick)
            if declared and (len(picks) < batch or cursor.in_epoch > declared - (batch if experiment.drop_last else 1)):
                self._check_length(declared)
            if len(picks) == batch or (picks and not experiment.drop_last):
                return cursor.epoch, picks
            if 0 < cursor.in_epoch < batch and experiment.drop_last:
                problem = f"it would drop all {cursor.in_epoch} samples, as they do not fill one global batch"
                raise SettingError("spec.batch.dropLast", problem)
            if cursor.epoch == experiment.epochs and cursor.in_epoch:
                return None
            self._begin_epoch(0)

    def _check_length(self, declared: int) -> None:
        """In an epoch's last step. What is left of it would be dropped."""
        (cursor,) = self.position.cursors
        while cursor.in_epoch <= declared and self._next_of(0):
            pass
        if cursor.in_epoch != declared:
            found = "more" if cursor.in_epoch > declared else cursor.in_epoch
            raise SettingError(
                "spec.data.samples", f"is {declared}, but epoch {cursor.epoch} of the stream has {found}"
            )

    def _of_mixture(self) -> tuple[int, list[Pick]]:
        experiment, picks = self._experiment, []
        epoch, size = 1, experiment.global_batch_size
        if experiment.samples:
            span = Timeline(experiment, experiment.samples).span(self.position.steps + 1)
            epoch, size = span.epoch, span.size
        for _ in range(size):
            source = self._most_overdue()
            while (pick := self._next_of(source)) is None:
                self._begin_epoch(source)
            picks.append(pick)
            self.position.cursors[source].given += 1
        return epoch, picks

    def _most_overdue(self) -> int:
        """Tijdeman's rule, under which no source is ever a whole sample ahead of its share, or behind it."""
        counts, total = [cursor.given for cursor in self.position.cursors], sum(self._weights)
        slack, now = max(2, 2 * len(counts) - 2), sum(counts) + 1
        due = (
            ((slack * (count + 1) - 1) * total / weight, source)
            for source, (count, weight) in enumerate(zip(counts, self._weights, strict=True))
            if slack * (now * weight - count * total) >= total
        )
        return min(due)[1]

    def _begin_epoch(self, source: int) -> None:
        cursor = self.position.cursors[source]
        if not cursor.in_epoch:
            name = f"source {source} of the Mix" if self._order.kind == "Mix" else "the stream"
            why = f" in epoch {cursor.epoch}; it must be possible to read it again" * (cursor.epoch > 1)
            raise SettingError("dataset", f"{name} is empty{why}")
        cursor.epoch, cursor.in_epoch, cursor.opened, cursor.turn = cursor.epoch + 1, 0, 0, 0

    def _next_of(self, source: int) -> Pick | None:
        cursor, shape = self.position.cursors[source], self._order.sources[source]
        if shape.shards is not None:
            pick = self._next_in_shards(source, cursor, shape)
        elif cursor.in_epoch < (shape.samples or 0):
            pick = Pick(ShardKey(source, cursor.epoch, 0), self._shuffle(source, cursor.epoch)[cursor.in_epoch])
        else:
            pick = None
        if pick:
            cursor.in_epoch += 1
            self._shards.take(pick)
        return pick

    def _next_in_shards(self, source: int, cursor: Cursor, shape: SourceShape) -> Pick | None:
        slots, count, block = cursor.slots, shape.shards or 0, block_size(shape)

        def next_shard() -> list[int]:
            cursor.opened += 1
            return [self._shuffle(source, cursor.epoch)[cursor.opened - 1], 0, 0]

        while len(slots) < SLOTS and cursor.opened < count:
            slots.append(next_shard())
        while slots:
            turn = cursor.turn = cursor.turn % len(slots)
            shard, taken, end = slot = slots[turn]
            key = ShardKey(source, cursor.epoch, shard)
            if taken == end and taken % block == 0:  # a block that was not full was the last
                end = slot[2] = self._shards.count(key, taken + block)
            if taken >= end:
                slots[turn : turn + 1] = [next_shard()] if cursor.opened < count else []
                continue
            slot[1], cursor.turn, start = taken + 1, turn + 1, taken - taken % block
            if end - start == 1:
                return Pick(key, start)
            places = self._block_order(end - start, self._experiment.seed, *key, start)
            return Pick(key, start + places[taken - start])
        return None

    def _epoch_order(self, source: int, epoch: int) -> EpochOrder:
        shape = self._order.sources[source]
        return EpochOrder(
            shape.shards or shape.samples or 1, derive_seed("source", self._experiment.seed, source), epoch
        )
