"""Tells that a stream's shards are the ones that they were, without reading them through."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from steadystep.training.data.streams.sources import Source

_END_BYTES = 2**15  # of each end of a file. A compressed one has its own checksum there
_MOST_OPENED = 2000  # with more shards, only their sizes count


def names_digest(sources: Sequence[Source]) -> str:
    """By their last parts, since two machines may keep the same files in other folders."""
    shards = (shard for source in sources if not isinstance(source.shards, range) for shard in source.shards or ())
    names = [PurePath(shard).name if isinstance(shard, str | os.PathLike) else "" for shard in shards]
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:12]


def file_marks(sources: Sequence[Source]) -> list[list[int]]:
    """For each source, a number for each shard: 0 if it is no local file."""
    listed = [() if isinstance(source.shards, range) else source.shards or () for source in sources]
    may_open = sum(map(len, listed)) <= _MOST_OPENED
    return [[_mark(shard, may_open) for shard in shards] for shards in listed]


def _mark(shard: Any, may_open: bool) -> int:
    try:
        path = Path(shard)
        if not path.is_file():
            return 0
        size, ends = path.stat().st_size, b""
        if may_open:
            with path.open("rb") as file:
                ends = file.read(_END_BYTES)
                file.seek(max(len(ends), size - _END_BYTES))
                ends += file.read(_END_BYTES)
    except (OSError, TypeError, ValueError):
        return 0
    return 1 + zlib.crc32(b"%d" % size + ends)
