"""Waits for storage that fails, for as long as the job holds its state."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from steadystep.contract import env
from steadystep.training.link.reporter import Reporter
from steadystep.training.state.training_state import TrainingState

_LONGEST_REST_SECONDS = 30

T = TypeVar("T")


class Retrying:
    def __init__(self, state: TrainingState, reporter: Reporter) -> None:
        self._state, self._reporter = state, reporter

    def until_written(self, what: str, write: Callable[[], T]) -> T:
        problem = f"{what} of step {self._state.step} cannot be written"
        return self._retried(write, OSError, problem, "The job holds its state, and retries.")

    def until_reached(self, attempt: Callable[[], T]) -> T:
        """A store that is away costs time, and none of the job's retries."""
        if env.SETTINGS not in os.environ and not self._state.is_current:
            return attempt()  # nothing would be lost, and no status would say why it waits
        return self._retried(attempt, ConnectionError, "The store cannot be reached", "The job waits for it.")

    def _retried(self, attempt: Callable[[], T], passing: type[OSError], problem: str, meanwhile: str) -> T:
        link, rest, stop_seen = self._reporter.link, self._reporter.link.timeouts.heartbeat, None
        has_failed = passing is OSError  # a write that works also ends an earlier one's problem
        while True:
            try:
                result = attempt()
            except passing as error:
                stop_seen = (stop_seen or time.monotonic()) if link.stopping else None
                if stop_seen and time.monotonic() - stop_seen > link.timeouts.silence:
                    raise
                self._reporter.storage_failed("CheckpointFailed", f"{problem}: {error}. {meanwhile}")
                time.sleep(link.timeouts.heartbeat if link.stopping else rest)
                rest, has_failed = min(2 * rest, _LONGEST_REST_SECONDS), True
            else:
                if has_failed:
                    self._reporter.storage_works("CheckpointFailed")
                return result
