"""A corpus that is read once, into a temporary file from which any window can be had."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence

from steadystep.workloads.gpt.options import InputError

_BLOCK_BYTES = 2**20


class Spool:
    """The file has no name, so it goes however the process ends."""

    def __init__(self, encoded: Iterable[bytes]) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size, waiting = 0, bytearray()
        for part in encoded:
            waiting += part
            if len(waiting) >= _BLOCK_BYTES:
                self._move_in(waiting)
        self._move_in(waiting)

    def read(self, start: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, start)

    def digest(self, end: int) -> str:
        digest = hashlib.sha256()
        for start in range(0, end, _BLOCK_BYTES):
            digest.update(self.read(start, min(_BLOCK_BYTES, end - start)))
        return digest.hexdigest()

    def _move_in(self, waiting: bytearray) -> None:
        self.size += len(waiting)
        try:
            while waiting:
                del waiting[: self._file.write(waiting)]
        except OSError as error:
            problem = f"the corpus is unpacked here: {error.strerror}; name a folder with more room in TMPDIR"
            raise InputError(f"{tempfile.gettempdir()}: {problem}") from None


class SpooledWindows:
    """The first so many of a spool, as a map-style dataset."""

    def __init__(self, spool: Spool, count: int, context: int, width: int) -> None:
        self._spool, self._count, self._stride, self._width = spool, count, context * width, width

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> bytes:
        return self._spool.read(range(self._count)[index] * self._stride, self._stride + self._width)


class SpooledChats:
    """Samples of any length, as a map-style dataset. Each lies between two neighbours in `ends`."""

    def __init__(self, spool: Spool, ends: Sequence[int]) -> None:
        self._spool, self._ends = spool, ends

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = self._ends[index], self._ends[index + 1]
        return self._spool.read(start, end - start)
