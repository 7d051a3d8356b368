"""Passes one of a worker's output streams on, and notes its lines on the way."""

import contextlib
import os
import re
import select
import threading
from collections.abc import Callable

_PIPE_BYTES = 2**20  # the most that a pipe holds
_LINE_BYTES = 2**15  # a longer line is noted in pieces
_DRAWN_OVER = re.compile(rb"^.*\r(?=[^\r\n])", re.MULTILINE)


class OutputRelay:
    """A thread, so that a slow reader of our own output holds up the script and not the heartbeat."""

    def __init__(self, destination: int, note: Callable[[bytes], None]) -> None:
        """`note` gets whole lines, of a progress bar only the last state, and must not block."""
        self._destination, self._note, self._rest = destination, note, b""
        self._pipe, self.write_end = os.pipe()
        self._woken, self._wake = os.pipe()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def finish(self) -> None:
        """With what is in the pipe by now. A daemon that the script started may hold its end off for ever."""
        os.close(self._wake)

    def _run(self) -> None:
        watched, is_last = select.poll(), False
        for descriptor in (self._pipe, self._woken):
            watched.register(descriptor, select.POLLIN)
        while not is_last and self._pipe in (ready := dict(watched.poll())):
            is_last = self._woken in ready
            if not (chunk := os.read(self._pipe, _PIPE_BYTES if is_last else 2 * _LINE_BYTES)):
                break
            for start in range(0, len(chunk), _LINE_BYTES):
                self._note_lines(chunk[start : start + _LINE_BYTES])
            with contextlib.suppress(OSError):
                while chunk:
                    chunk = chunk[os.write(self._destination, chunk) :]
        if self._rest:
            self._note_lines(b"\n")
        os.close(self._pipe)
        os.close(self._woken)

    def _note_lines(self, chunk: bytes) -> None:
        text = self._rest + chunk
        lines, newline, self._rest = (_DRAWN_OVER.sub(b"", text) if b"\r" in text else text).rpartition(b"\n")
        if newline:
            self._note(lines + newline)
        if len(self._rest) >= _LINE_BYTES:
            self._note(self._rest + b"\n")
            self._rest = b""
