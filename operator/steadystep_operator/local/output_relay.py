"""Passes a replica's output on, a line at a time."""

import asyncio
import os
from collections.abc import Callable

_LINE_BYTES = 65536
_PIPE_BYTES = 2**20  # the most that a pipe holds


class OutputRelay:
    def __init__(self, descriptor: int, show_line: Callable[[bytes], None]) -> None:
        self._descriptor, self._show_line = descriptor, show_line
        self._rest = b""
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def close(self) -> None:
        """Does not wait for the pipe's end, which a daemon that the script started may hold off for ever."""
        self._read()
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)
        if self._rest:
            self._show_line(self._rest)

    def _read(self) -> None:
        try:
            chunk = os.read(self._descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(self._descriptor)
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            self._show_line(line + b"\n")
        if len(self._rest) > _LINE_BYTES:
            self._show_line(self._rest)
            self._rest = b""
