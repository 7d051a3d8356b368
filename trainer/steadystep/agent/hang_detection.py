"""Tells a process that has hung from one that is busy."""

from pathlib import Path

from steadystep.contract.messages import SILENCE_SECONDS

# A process that is silent but not suspended may only be in a long call that holds Python's lock.
_HUNG_SECONDS = 300.0


class HangDetector:
    def __init__(self) -> None:
        self._seconds = 0.0

    def end(self) -> None:
        self._seconds = 0.0

    def is_too_long_after(self, seconds: float, pid: int | None, *, should_report: bool) -> bool:
        suspended = _is_suspended(pid)
        self._seconds = self._seconds + seconds if suspended or should_report else 0
        return self._seconds >= (SILENCE_SECONDS if suspended else _HUNG_SECONDS)


def _is_suspended(pid: int | None) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    except OSError:
        return False
