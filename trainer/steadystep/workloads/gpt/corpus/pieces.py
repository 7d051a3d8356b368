"""A file, or a stretch of one that can be read without the rest."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from steadystep.workloads.gpt.corpus.files import BadData, DataFile, Format, is_compressed, open_stored, unpacked
from steadystep.workloads.gpt.corpus.records import Record, csv_records, json_records, parquet_records
from steadystep.workloads.gpt.corpus.text import MARK, decoded, encoding_of, read_blocks


@dataclass(frozen=True)
class Piece:
    """Has the lines or row groups that begin within these bytes. Of a file that cannot be cut, the first has all."""

    file: DataFile
    start: int = 0
    end: int | None = None

    @property
    def size(self) -> int:
        return (self.end or self.file.size) - self.start


def cut(file: DataFile, size: int) -> list[Piece]:
    if file.format is Format.CSV or is_compressed(file.path):  # a line of CSV may be the middle of a cell
        return [Piece(file)]
    return [Piece(file, at, at + size if at + size < file.size else None) for at in range(0, file.size, size)]


def read_text(piece: Piece) -> Iterator[str]:
    with _opened(piece) as (_, texts):
        yield from texts


def read_records(piece: Piece, field: str) -> Generator[Record, None, None]:
    with _opened(piece) as (file, texts):
        if piece.file.format is Format.PARQUET:
            yield from parquet_records(file, field, slice(piece.start, piece.end))
        elif piece.file.format is Format.CSV:
            yield from csv_records(texts, field)
        else:
            yield from json_records(texts, field, may_be_array=not piece.start)


def located(problem: BadData, piece: Piece) -> Exception:
    """Only now are the lines before the piece counted."""
    before = 0
    if piece.start and problem.number and problem.unit == "line":
        with open_stored(piece.file.path) as file:
            before = 1 + sum(block.count(b"\n") for block in read_blocks(file, piece.start - 1))
    return problem.in_file(piece.file.path, before)


@contextlib.contextmanager
def _opened(piece: Piece) -> Iterator[tuple[BinaryIO, Iterator[str]]]:
    with open_stored(piece.file.path) as stored, unpacked(stored) as file:
        yield file, decoded(_blocks(piece, file, is_stored=file is stored))


def _blocks(piece: Piece, file: BinaryIO, *, is_stored: bool) -> Iterator[bytes]:
    if not (piece.start or piece.end) or not (is_stored and _has_plain_lines(file, piece.file.format)):
        yield from () if piece.start else read_blocks(file)
        return
    if piece.start:
        file.seek(piece.start - 1)
        for _ in _rest_of_line(file, piece.end):
            pass
    last = b"\n"
    for last in read_blocks(file, piece.end):
        yield last
    if not last.endswith(b"\n"):
        yield from _rest_of_line(file, None)


def _has_plain_lines(file: BinaryIO, kind: Format) -> bool:
    start = next(read_blocks(file), b"")
    file.seek(0)
    is_array = kind is Format.JSON and start.removeprefix(MARK.encode()).lstrip().startswith(b"[")
    return encoding_of(start) == "UTF-8" and not is_array


def _rest_of_line(file: BinaryIO, end: int | None) -> Iterator[bytes]:
    for block in read_blocks(file, end):
        line, line_end, beyond = block.partition(b"\n")
        file.seek(-len(beyond), 1)
        yield line + line_end
        if line_end:
            return
