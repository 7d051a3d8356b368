"""Writes evaluations.jsonl, whole, from what the state holds."""

import contextlib
import threading
from collections.abc import Callable

from steadystep.contract.steplog import EVALUATIONS
from steadystep.training.base.errors import Fenced
from steadystep.training.storage.writers.fencing import Writer

_START = b'{"version":1,"step":'


class EvaluationLog:
    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self.text = ""  # what it should hold
        self._warn_once, self._lock = warn_once, threading.Lock()
        self._written: tuple[Writer, str] | None = None

    def write(self, writer: Writer) -> None:
        """From any thread. Raises Fenced or OSError."""
        with self._lock:
            text, path, start = self.text, writer.folder / EVALUATIONS, None
            if self._written == (writer, text):
                return
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                start = file.read(len(_START))
            if start not in (None, _START):
                if text:
                    self._warn_once("EvaluationsNotLogged", f"{path} is not Steadystep's, so it is left as it is.")
            elif text:
                writer.write_text(EVALUATIONS, text)
            elif start:
                writer.remove(path)
            self._written = writer, text

    def write_or_warn(self, writer: Writer) -> None:
        try:
            self.write(writer)
        except Fenced:
            pass  # the successor writes it
        except OSError as error:
            if self.text:
                self._warn_once("EvaluationsNotLogged", f"{EVALUATIONS} cannot be written: {error}. Training goes on.")
