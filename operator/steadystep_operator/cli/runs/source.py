"""An output folder to copy from, wherever it is."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Protocol

from steadystep_operator.cli.base.errors import UsageError


class Source(Protocol):
    """A name is relative to the folder, and no more trustworthy than its writers. A missing file raises OSError."""

    place: str  # in words, and the same each time for one folder

    def files(self, folder: str = "") -> list[str]:
        """At any depth, but for hidden ones."""

    def checkpoints(self) -> dict[int, str]:
        """By step, the folders of those that a run can go on from."""

    def read(self, name: str) -> tuple[int, Generator[bytes, None, None]]:
        """The file's size, and its bytes in pieces. What is added to it meanwhile is left out."""


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        file = f"{error.filename}: " if error.filename not in (None, source.place) else ""
        raise UsageError(f"cannot read {source.place}: {file}{error.strerror or error}") from None


def read_small(source: Source, name: str, most: int = 2**20) -> bytes | None:
    """None if there is no such file."""
    try:
        size, pieces = source.read(name)
        if size > most:
            pieces.close()
            raise OSError(f"{name} has {size:,} bytes, which is more than Steadystep writes there")
        return b"".join(pieces)
    except FileNotFoundError:
        return None
