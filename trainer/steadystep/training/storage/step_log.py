"""Writes steps.jsonl. Nothing here that training waits for takes longer as the log grows."""

import contextlib
import io
import math
import os
import re
from collections.abc import Iterator, Reversible
from typing import BinaryIO

from steadystep.store import Location, open_step_log
from steadystep.training.storage.writers.fencing import Writer

_WHOLE_LINE = re.compile(rb'\{[^\n\0]*?"step": ?(\d{1,15})[^\n\0]*\}\r?\n')
_BLOCK_BYTES = 2**16
_COPY_BYTES = 2**23


def last_logged_step(folder: Location) -> int:
    try:
        with open_step_log(folder) as file:
            return _end_through(file, math.inf)[0]
    except FileNotFoundError:
        return 0


def copy_log(source: Location, through_step: int, writer: Writer) -> None:
    """Another folder's lines up to this step become the log."""
    writer.check()
    copy = writer.open_log()
    with copy.reader:
        copy.truncate(0)
        with contextlib.suppress(FileNotFoundError), open_step_log(source) as file:
            end = _end_through(file, through_step)[1]
            for start in range(file.seek(0), end, _COPY_BYTES):
                data = file.read(min(_COPY_BYTES, end - start))
                writer.check()
                copy.append(data)
                copy.sync()


def first_damage(folder: Location, length: int) -> str | None:
    """Reads the first `length` bytes, and says where their steps first fail to count up."""
    before = None
    with open_step_log(folder) as file:
        for number, line in enumerate(file, start=1):
            if (length := length - len(line)) < 0:
                break
            if (step := _step_of(line)) is None:
                return f"line {number} cannot be read"
            if before is not None and step != before + 1:
                return f"line {number} has step {step}, after step {before}"
            before = step
    return None


class StepLog:
    """The log as one writer holds it. That writer looks at its fence before every change."""

    def __init__(self, writer: Writer, through_step: int) -> None:
        self._writer = writer
        writer.check()
        self._file = writer.open_log()
        try:
            self.last_step, self.size = _end_through(self._file.reader, through_step)
            writer.check()
            self._file.truncate(self.size)
        except BaseException:
            self.close()
            raise

    def is_whole(self) -> bool:
        """False once it has been removed, replaced or cut short."""
        return self._file.is_in_place() and self._file.size() >= self.size

    def catch_up(self, recent_lines: Reversible[tuple[int, str]]) -> range:
        """Append the lines that the log does not have yet: all of them or, on an error, none.

        Returns the steps that it lacks before them.
        """
        missing = []
        for step, line in reversed(recent_lines):
            if step <= self.last_step:
                break
            missing.append((step, line))
        data = "".join(line for _, line in reversed(missing)).encode()
        # A former writer that was frozen just after looking at its fence has added a line since.
        has_strays = self._file.size() > self.size
        self._writer.check()
        if has_strays:
            self._file.truncate(self.size)
        try:
            self._file.append(data)
        except OSError:
            self._file.truncate(self.size)
            raise
        self.size += len(data)
        if not missing:
            return range(0)
        gap, self.last_step = range(self.last_step + 1, missing[-1][0]), missing[0][0]
        return gap

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.reader.close()


def _end_through(file: BinaryIO, through_step: float) -> tuple[int, int]:
    """The last step up to this one that the log has, and where its line ends.

    A step's number is believed only if the line before agrees, so that one damaged digit costs no other line.
    """
    later: list[tuple[int | None, int]] = []  # the lines after this one, the nearest last
    for step, end in _backwards(file):
        if later and step is not None and later[-1][0] == step + 1 <= through_step:
            last, end = step + 1, later.pop()[1]
            break
        later = [*later[-2:], (step, end)]
    else:
        last, end = 0, 0
    while later:
        step, later_end = later.pop()
        if step is None or last >= through_step:
            break
        if step == through_step + 1 or (step > through_step and later and later[-1][0] == step + 1):
            break  # what follows a gap
        # Beyond a gap if its number is higher, and otherwise damaged: then its place tells which step it is.
        last, end = step if last < step <= through_step else last + 1, later_end
    return last, end


def _backwards(file: BinaryIO) -> Iterator[tuple[int | None, int]]:
    """Each line's step, or None if a crash has torn it, and where the line ends."""
    end = start = file.seek(0, os.SEEK_END)
    rest = b""
    while start:
        size = min(start, _BLOCK_BYTES)
        start = file.seek(start - size)
        lines = io.BytesIO(file.read(size) + rest).readlines()
        rest = lines.pop(0) if start else b""
        for line in reversed(lines):
            yield _step_of(line), end
            end -= len(line)


def _step_of(line: bytes) -> int | None:
    whole = _WHOLE_LINE.fullmatch(line)
    return int(whole[1]) if whole else None
