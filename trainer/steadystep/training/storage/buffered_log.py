"""Keeps the step log level with training, through times when storage takes nothing."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable

from steadystep.contract.steplog import STEP_LOG
from steadystep.store import Location
from steadystep.training.state.training_state import MOST_LINES_HELD, TrainingState
from steadystep.training.storage.step_log import StepLog, first_damage
from steadystep.training.storage.writers.fencing import Writer

_WAIT_FACTOR = 10  # times as long as a failed attempt took
_READ_AT_ONCE_BYTES = 2**20  # a longer log is looked over in the background


class BufferedStepLog:
    def __init__(
        self,
        state: TrainingState,
        writer: Callable[[], Writer],
        prepare: Callable[[Writer], None],
        warn: Callable[[str, str], None],
    ) -> None:
        """`prepare` is called each time before the log is opened."""
        self._state, self._writer, self._prepare, self._warn = state, writer, prepare, warn
        self._log: StepLog | None = None
        self._cut_back_to: int | None = None  # until the log has been taken over
        self._held: deque[tuple[int, str]] = deque(maxlen=MOST_LINES_HELD)  # since a write failed, by step
        self._retry_at = 0.0

    @property
    def awaits_takeover(self) -> bool:
        return self._cut_back_to is not None

    def begin_takeover(self) -> None:
        self._cut_back_to, self._retry_at = self._state.step, 0.0
        while self._held and self._held[-1][0] > self._state.step:
            self._held.pop()

    def write_unless_resting(self) -> bool:
        """Returns whether it wrote. An attempt on failing storage may be slow, so it is not made at every step."""
        if (started := time.monotonic()) < self._retry_at:
            self._hold_lines()
            return False
        try:
            self._write()
        except OSError:
            self._retry_at = started + _WAIT_FACTOR * (time.monotonic() - started)
            self._hold_lines()
            raise
        return True

    def catch_up(self) -> None:
        """Try at once."""
        if self.awaits_takeover or self._log:
            self._write()

    def look_for_damage(self) -> None:
        def look(folder: Location, size: int) -> None:
            with contextlib.suppress(OSError):
                if damage := first_damage(folder, size):
                    self._warn("StepLogDamaged", f"In {STEP_LOG}, {damage}. Every line is kept as it is.")

        if self._log and self._log.size > _READ_AT_ONCE_BYTES:
            threading.Thread(target=look, args=(self._writer().folder, self._log.size), daemon=True).start()
        elif self._log:
            look(self._writer().folder, self._log.size)

    def sync_through(self, step: int) -> None:
        if self._log:
            if self._log.last_step < step and self._state.recent_lines:
                raise OSError("the step log could not be written up to this step")
            self._log.sync()

    def close(self) -> None:
        if self._log:
            self._log.close()
        self._log = None

    def _write(self) -> None:
        writer = self._writer()
        writer.check()
        lost_through = 0
        if self._cut_back_to is None and self._log and not self._log.is_whole():
            lost_through = self._log.last_step
            self._cut_back_to = self._state.step
        if self._cut_back_to is not None:
            self._prepare(writer)
            self.close()
            self._log = StepLog(writer, self._cut_back_to)
        self._cut_back_to = None
        if self._held:
            self._hold_lines()
        if self._log and (gap := self._log.catch_up(self._held or self._state.recent_lines)):
            self._warn("StepLogHasGap", f"{STEP_LOG} lacks steps {gap[0]} to {gap[-1]}. Training goes on.")
        elif lost_through:
            self._warn("StepLogRewritten", f"{STEP_LOG} was cut or removed; steps 1 to {lost_through} are restored.")
        self._held.clear()

    def _hold_lines(self) -> None:
        newest = self._held[-1][0] if self._held else 0
        newer = itertools.takewhile(lambda line: line[0] > newest, reversed(self._state.recent_lines))
        self._held.extend(reversed(list(newer)))
