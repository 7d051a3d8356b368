"""Python's file interface over a store's requests."""

import io
import os
from collections.abc import Callable
from typing import Any

from steadystep.store.client import os_errors

PART_BYTES = 2**24  # S3 takes 10,000 parts
_COPY_BYTES = 2**20


class RangeReader(io.RawIOBase):
    def __init__(self, size: Callable[[], int], read: Callable[[int, int], bytes], most: int) -> None:
        """`read` takes a start and an end, which are at `most` so far apart."""
        self._size, self._read, self._most, self._position = size, read, most, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size()}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        end = min(self._size(), self._position + min(len(view), self._most))
        data = self._read(self._position, end) if end > self._position else b""
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(self._most), b""))


class Upload:
    """Holds the first part back, since an object that has no more is written by one request."""

    def __init__(self, open_parts: Callable[[], Any], name: str) -> None:
        self._open_parts, self._name = open_parts, name
        self._first = bytearray()
        self._parts: Any = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self._parts is None and len(self._first) + len(view) < PART_BYTES:
            self._first += view
            return len(view)
        with os_errors(self._name):
            if self._parts is None:
                self._parts = self._open_parts()
                self._parts.write(bytes(self._first))
                self._first.clear()
            for start in range(0, len(view), _COPY_BYTES):
                self._parts.write(bytes(view[start : start + _COPY_BYTES]))
        return len(view)

    def flush(self) -> None:
        pass

    def finish(self) -> bytes | None:
        """Completes an upload in parts. Otherwise returns what is to be written."""
        if self._parts is None:
            return bytes(self._first)
        with os_errors(self._name):
            self._parts.close()
        return None
