"""Which exits spend a job's retries, and how long to wait before the next. Pure."""

import signal
from dataclasses import dataclass, replace

from steadystep.contract.messages import Exit

_INCIDENT_SECONDS = 30.0
_KILLED = {code for number in (signal.SIGKILL, signal.SIGTERM) for code in (-number, 128 + number)}


def backoff_seconds(earlier_failures: int, most: float) -> float:
    return min(2.0 ** min(earlier_failures, 30), most)


def was_killed(ending: Exit) -> bool:
    return ending.code in _KILLED and not ending.permanent


@dataclass(frozen=True)
class Failures:
    """Save this with the roster. Times are Unix seconds."""

    count: int = 0
    message: str = ""  # of the newest incident's first failure
    permanent: bool = False
    time: float = 0
    retry_at: float = 0  # start no replica before this
    step_at_last_kill: int | None = None
    no_gpu: bool = False  # the cause of that failure

    def exhausted(self, backoff_limit: int) -> bool:
        return self.permanent or self.count > backoff_limit

    def after(self, ending: Exit, *, started: float, ended: float, step: int, max_wait: float = 300) -> "Failures":
        """The record once a replica has ended like this. Giving the same ending again changes nothing.

        Do not call this for a replica that was told to stop, evicted or removed: those are free.
        """
        if ending.code == 0 or self.permanent:
            return self
        # A fault in the script ends all replicas at about the same time, and is one failure.
        killed = was_killed(ending)
        same_incident = ended <= self.time or (started < self.time and ended - self.time < _INCIDENT_SECONDS)
        # Peers survive a kill, so a script that fails after a free one has a fault of its own.
        follows_free_kill = self.retry_at <= self.time and not killed
        if same_incident and not ending.permanent and not follows_free_kill:
            return self
        if killed and (self.step_at_last_kill is None or step > self.step_at_last_kill):
            # A kill comes from outside. Only one that keeps the job from advancing is held against it.
            return replace(self, time=ended, retry_at=ended, step_at_last_kill=step)
        return Failures(
            count=self.count + 1,
            message=ending.message or f"exited with code {ending.code}",
            permanent=ending.permanent,
            time=ended,
            retry_at=ended + backoff_seconds(self.count, max_wait),
            step_at_last_kill=self.step_at_last_kill,
            no_gpu=ending.no_gpu,
        )
