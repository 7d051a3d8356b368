"""One file of a corpus, on a disk or in a bucket: what its name says, and its bytes."""

import contextlib
import gzip
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePath
from typing import BinaryIO, cast

from steadystep.store import Location, ObjectPath
from steadystep.workloads.gpt.options import InputError


class Format(StrEnum):
    TEXT = "text"
    JSON = "JSON"  # one object a line, or an array of them
    CSV = "CSV"
    PARQUET = "Parquet"


SUFFIXES = {
    **dict.fromkeys((".txt", ".md", ".rst"), Format.TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), Format.JSON),
    **dict.fromkeys((".csv", ".tsv"), Format.CSV),
    ".parquet": Format.PARQUET,
}
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_GZIP, _ZSTD = b"\x1f\x8b", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame to be skipped
_REQUEST_BYTES = 2**21  # a stream has many objects open


class BadData(Exception):
    """What is wrong in a file. Whoever has opened it adds the name."""

    def __init__(self, problem: str, number: int | None = None, unit: str = "line") -> None:
        super().__init__(problem)
        self.number, self.unit = number, unit

    def in_file(self, path: Location, lines_before: int = 0) -> InputError:
        place = "" if self.number is None else f", {self.unit} {lines_before + self.number}"
        return InputError(f"{path}{place}: {self}")


@dataclass(frozen=True)
class DataFile:
    path: Location
    size: int
    format: Format


def unpacked_name(path: Location) -> PurePath:
    name = PurePath(path.name)
    return PurePath(name.stem) if name.suffix.lower() in _COMPRESSED_SUFFIXES else name


def is_compressed(path: Location) -> bool:
    return unpacked_name(path).name != path.name


def open_stored(path: Location) -> BinaryIO:
    return path.open("rb", _REQUEST_BYTES) if isinstance(path, ObjectPath) else path.open("rb")


@contextlib.contextmanager
def unpacked(stored: BinaryIO) -> Iterator[BinaryIO]:
    """Yields `stored` itself unless it is compressed. The name cannot tell: a download may have been unpacked."""
    start = stored.read(4)
    stored.seek(0)
    damage: tuple[type[Exception], ...]
    if start.startswith(_GZIP):
        file, damage = cast(BinaryIO, gzip.open(stored)), (gzip.BadGzipFile, zlib.error)  # noqa: SIM115
    elif start in _ZSTD:
        with extra_needed():
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # for `zstd --long`
        file, damage = cast(BinaryIO, zstd.open(stored, options=options)), (zstd.ZstdError,)
    else:
        yield stored
        return
    try:
        with file:
            yield file
    except (EOFError, *damage) as error:
        raise BadData(f"damaged or cut short ({error})") from None


@contextlib.contextmanager
def extra_needed() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as missing:
        raise BadData(f"reading it needs {missing.name}: install the extra 'steadystep[corpora]'") from None


@contextlib.contextmanager
def os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or '--data'}: {error.strerror}") from None
