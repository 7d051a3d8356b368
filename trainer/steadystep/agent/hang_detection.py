"""Tells a process that has hung from one that is busy."""

from pathlib import Path

from steadystep.contract.timeouts import Timeouts


class HangDetector:
    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts, self._seconds = timeouts, 0.0

    def reset(self) -> None:
        self._seconds = 0.0

    def has_hung(self, pid: int | None, *, should_report: bool) -> bool:
        """Call once a heartbeat."""
        suspended = _is_suspended(pid)
        self._seconds = self._seconds + self._timeouts.heartbeat if suspended or should_report else 0
        # One that is silent but not suspended may only be in a long call that holds Python's lock.
        return self._seconds >= (self._timeouts.silence if suspended else self._timeouts.hang)


def _is_suspended(pid: int | None) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    except OSError:
        return False
