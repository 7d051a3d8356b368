"""A corpus that is read as the run goes, in shards that each give their own windows."""

import itertools
import mmap
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from steadystep.workloads.gpt.corpus.documents import documents
from steadystep.workloads.gpt.corpus.files import DataFile
from steadystep.workloads.gpt.corpus.finding import Corpus
from steadystep.workloads.gpt.corpus.packing import Encoding, windows
from steadystep.workloads.gpt.corpus.pieces import Piece, cut

SHARD_BYTES = 2**23  # a resume reads each open shard again up to its place. Another value gives another data order


@dataclass(frozen=True)
class Shard:
    number: int
    pieces: list[Piece]

    def __str__(self) -> str:
        first, *others = self.pieces
        start = f" from byte {first.start:,}" if first.start else ""
        return f"{first.file.path}{start}" + (f" to {others[-1].file.path}" if others else "")


class ShardedWindows:
    def __init__(self, corpus: Corpus, encoding: Encoding, context: int) -> None:
        self._corpus, self._encoding, self._context = corpus, encoding, context
        self.shards = [Shard(number, pieces) for number, pieces in enumerate(_grouped(corpus.files))]
        self.is_local = all(isinstance(file.path, Path) for file in corpus.files)
        self._held_out: dict[int, int] = {}  # windows, by shard
        self._has_warned = mmap.mmap(-1, 1)  # shared with the processes that are forked to read

    def hold_out(self, most: int) -> list[bytes]:
        """The first windows, since the last could not be had without reading a shard through. At most half of all."""
        numbered = ((shard.number, one) for shard in self.shards for one in self._windows(shard, is_quiet=True))
        first = list(itertools.islice(numbered, 2 * most))
        held_out = first[: len(first) // 2]
        self._held_out = Counter(number for number, _ in held_out)
        return [window for _, window in held_out]

    def read(self, shard: Shard) -> Iterator[bytes]:
        return itertools.islice(self._windows(shard, is_quiet=False), self._held_out.get(shard.number, 0), None)

    def _windows(self, shard: Shard, *, is_quiet: bool) -> Iterator[bytes]:
        found = documents(shard.pieces, self._corpus.text_field, (lambda _: None) if is_quiet else self._warn)
        return windows(self._encoding.encode(found), self._context, self._encoding.width)

    def _warn(self, piece: Piece) -> None:
        if not self._has_warned[0]:
            self._has_warned[0] = 1
            where = f"no text in {self._corpus.text_field!r}, such as one in {piece.file.path}"
            print(f"warning: passing over the records that have {where}", file=sys.stderr, flush=True)


def _grouped(files: list[DataFile]) -> Iterator[list[Piece]]:
    """Small files go together, or each would lose the end that fills no window."""
    group, size = list[Piece](), 0
    for piece in (piece for file in files for piece in cut(file, SHARD_BYTES)):
        if group and size + piece.size > SHARD_BYTES:
            yield group
            group, size = [], 0
        group.append(piece)
        size += piece.size
    yield group
