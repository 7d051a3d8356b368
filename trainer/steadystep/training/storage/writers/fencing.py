"""The right to publish into an output folder, which a successor takes away: a writer is then *fenced*."""

import abc
from contextlib import AbstractContextManager
from typing import BinaryIO

from steadystep.store import Location


class LogFile(abc.ABC):
    reader: BinaryIO

    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def is_in_place(self) -> bool:
        """False once it has been removed or replaced."""

    @abc.abstractmethod
    def append(self, data: bytes) -> None: ...

    @abc.abstractmethod
    def truncate(self, size: int) -> None: ...

    @abc.abstractmethod
    def sync(self) -> None:
        """Afterwards it would outlive this machine."""


class Writer(abc.ABC):
    """What it publishes appears whole, and only until it is fenced. From then on its methods raise Fenced."""

    folder: Location
    staging: Location  # for files of its own

    @abc.abstractmethod
    def check(self) -> None:
        """Cheap enough for every step."""

    @property
    def is_cut_off(self) -> bool:
        """Whether storage is known not to answer."""
        return False

    @abc.abstractmethod
    def creating(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file at the top of the folder."""

    @abc.abstractmethod
    def publishing(self, name: str) -> AbstractContextManager[Location]:
        """Yields where to put a checkpoint's files. It replaces any other of its step."""

    @abc.abstractmethod
    def remove(self, path: Location) -> None:
        """A checkpoint, or a file at the top of the folder."""

    @abc.abstractmethod
    def set_aside(self, checkpoint: Location) -> Location:
        """Take it out of use without deleting it. Returns where it is now."""

    @abc.abstractmethod
    def open_log(self) -> LogFile: ...

    @abc.abstractmethod
    def publish_log(self) -> None:
        """Make sure that other programs find the whole log in steps.jsonl."""

    @abc.abstractmethod
    def close(self) -> None:
        """Earlier writers stay fenced."""

    def write_text(self, name: str, text: str) -> None:
        with self.creating(name) as file:
            file.write(text.encode())
