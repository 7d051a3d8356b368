"""Writes steps.jsonl."""

import os
import re
from collections.abc import Iterator, Reversible
from pathlib import Path

from steadystep.contract.steplog import STEP_LOG
from steadystep.training.storage.fencing import FencedWriter

_WHOLE_LINE = re.compile(rb'\{[^\n\0]*"step": ?(\d+)[^\n\0]*\}\r?\n')


def last_logged_step(folder: Path) -> int:
    return max((step for step, _ in _lines(folder / STEP_LOG)), default=0)


class StepLog:
    """The log of one writer.

    It starts as a copy of the log so far, renamed over it. A former writer that still appends does so to a file that
    no longer has a name.
    """

    def __init__(self, writer: FencedWriter, through_step: int) -> None:
        self._path = writer.folder / STEP_LOG
        self.last_step = 0
        with writer.publishing(self._path) as draft:
            self._file = draft.open("ab", buffering=0)
            with draft.open("ab") as copy:
                for step, line in _lines(self._path):
                    if self.last_step < step <= through_step:
                        copy.write(line)
                        self.last_step = step
            self.sync()
        self._size = os.fstat(self._file.fileno()).st_size

    def is_published(self) -> bool:
        return self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))

    def catch_up(self, recent_lines: Reversible[tuple[int, str]]) -> None:
        """Append the lines that the log does not have yet: all of them or, on an error, none."""
        missing = []
        for step, line in reversed(recent_lines):
            if step <= self.last_step:
                break
            missing.append((step, line))
        data = rest = "".join(line for _, line in reversed(missing)).encode()
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(self._size)
            raise
        self._size += len(data)
        self.last_step = missing[0][0] if missing else self.last_step

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Leaves out a line that a crash has torn."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                if whole := _WHOLE_LINE.fullmatch(line):
                    yield int(whole[1]), line
