"""Runs a script's `read`, so that a shard gives the same samples whoever reads it, and from wherever."""

import time
import traceback
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from steadystep.contract.data.streams import MAX_SHARD_SAMPLES, ShardKey
from steadystep.contract.order import derive_seed
from steadystep.training.base.errors import Refusal
from steadystep.training.data.seeding import host_generators, restore_host_generators, seed_generators
from steadystep.training.data.streams.codec import encode
from steadystep.training.data.streams.sources import Source

_RESTS = (0.2, 1, 4)  # seconds before each further try at one place
MUST_REPEAT = (
    "A stream must give the same samples each time that it is read in one epoch: open its files in __iter__ or read, "
    "not before, and draw random numbers from the global generators of torch, numpy or random."
)


class UnreadableShard(RuntimeError):
    pass


class Chunk(NamedTuple):
    key: ShardKey
    start: int
    samples: list[tuple[bytes, int]]  # each with the checksum of the shard up to and with it
    length: int | None  # of the shard, if it has ended


@dataclass
class _Open:
    samples: Iterator[Any]
    generators: Any
    count: int = 0
    checksum: int = 0
    has_ended: bool = False


@dataclass(frozen=True)
class _Failed:
    """How far a try came. The next must give the same up to there."""

    count: int
    checksum: int
    error: Exception


class ShardReader:
    def __init__(self, sources: Sequence[Source], seed: int) -> None:
        self._sources, self._seed = sources, seed
        self._open: dict[ShardKey, _Open] = {}

    def read(self, key: ShardKey, start: int, end: int) -> Chunk:
        """To get to `start`, a shard that is not there already is read from its beginning."""
        samples, outer, rests = list[tuple[bytes, int]](), host_generators(), iter(_RESTS)
        failed: _Failed | None = None
        try:
            while True:
                before = len(samples)
                try:
                    shard = self._advance(key, start + before, end, samples, failed)
                except Refusal:
                    raise
                except Exception as error:
                    if (broken := self._open.pop(key, None)) and not (failed and broken.count <= failed.count):
                        failed = _Failed(broken.count, broken.checksum, error)
                    rests = iter(_RESTS) if len(samples) > before else rests
                    if (rest := next(rests, None)) is None:
                        raise UnreadableShard(self._failure(key, start + len(samples), error)) from None
                    time.sleep(rest)
                else:
                    return Chunk(key, start, samples, shard.count if shard.has_ended else None)
        finally:
            restore_host_generators(outer)

    def close(self, key: ShardKey) -> None:
        self._open.pop(key, None)

    def _advance(
        self, key: ShardKey, start: int, end: int, samples: list[tuple[bytes, int]], failed: _Failed | None
    ) -> _Open:
        if (shard := self._open.get(key)) and shard.count <= start:
            restore_host_generators(shard.generators)
        else:
            seed_generators(derive_seed("shard", self._seed, *key))
            shard = self._open[key] = _Open(iter(self._sources[key.source].read(key.shard, key.epoch)), None)
        while shard.count < end and not shard.has_ended:
            try:
                data = encode(next(shard.samples))
            except StopIteration:
                shard.has_ended = True
                break
            shard.count, shard.checksum = shard.count + 1, zlib.crc32(data, shard.checksum)
            if failed and shard.count == failed.count and shard.checksum != failed.checksum:
                raise self._not_repeated(key, failed)
            if shard.count > start:
                samples.append((data, shard.checksum))
        if failed and shard.has_ended and shard.count < failed.count:
            raise self._not_repeated(key, failed)
        if shard.count > MAX_SHARD_SAMPLES:
            raise Refusal(f"{self._sources[key.source].name_of(key.shard)} has over {MAX_SHARD_SAMPLES:,} samples.")
        shard.generators = host_generators()
        return shard

    def _not_repeated(self, key: ShardKey, failed: _Failed) -> Refusal:
        name = self._sources[key.source].name_of(key.shard)
        return Refusal(
            f"Reading {name} failed after {failed.count} samples: {failed.error!r:.300}. "
            f"The next try gave other samples. {MUST_REPEAT}"
        )

    def _failure(self, key: ShardKey, count: int, error: Exception) -> str:
        name, cause = self._sources[key.source].name_of(key.shard), "".join(traceback.format_exception(error))
        return (
            f"{cause[-1500:]}\n{len(_RESTS) + 1} tries to read {name} have failed after {count} samples: {error!r:.300}"
        )
