"""Standard output that cannot be written is a mistake, and never looks like a command's own verdict."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from steadystep_operator.cli.base.errors import UsageError


class _Checked:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._explained():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._explained():
            self._stream.flush()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Or Python would try again as it exits, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            raise UsageError(f"standard output cannot be written: {error.strerror}") from None


@contextlib.contextmanager
def checked_output() -> Iterator[None]:
    """Typer would exit 1 for a closed pipe, which `compare` uses to say that two runs differ."""
    if sys.stdout is None:
        raise UsageError("standard output is closed")
    with contextlib.redirect_stdout(cast(TextIO, _Checked(sys.stdout))) as output:
        try:
            yield
        finally:
            output.flush()
