"""Copies step logs into TensorBoard's event files. The log stays the one record, so workers write nothing more."""

import contextlib
import time
from array import array
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from steadystep.contract.output import COMPLETED
from steadystep.contract.steplog import StepRecord
from steadystep.store import Location
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.runs.evaluations import read_evaluations
from steadystep_operator.cli.runs.step_log import StepReader, quantities

_SUFFIX = ".steadystep"
_FOLLOW_SECONDS = 1


def export(runs: Mapping[str, Location], logdir: Path, *, follow: bool) -> None:
    with contextlib.ExitStack() as stack:
        copies = [_Copy(path, logdir / name, stack) for name, path in runs.items()]
        while (copies := [copy for copy in copies if not copy.catch_up()]) and follow:
            time.sleep(_FOLLOW_SECONDS)


class _Copy:
    def __init__(self, folder: Location, target: Path, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._reader = StepReader(folder)
        stack.callback(lambda: self._reader.close())  # whichever it is by then
        target.mkdir(parents=True, exist_ok=True)
        for earlier in target.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._writer = EventFileWriter(str(target), max_queue_size=1000, filename_suffix=_SUFFIX)
        stack.callback(self._writer.close)
        self._times = array("d")  # of the lines copied: a step that is done again has another
        self._evaluated: set[tuple[int, str]] = set()  # the steps and names that have been copied
        self._position = 0
        self._before: StepRecord | None = None

    def catch_up(self) -> bool:
        """Returns whether the run has finished."""
        finished = (self._folder / COMPLETED).exists()  # asked first, or its last lines could be missed
        if not self._reader.reopen():
            self._reader.close()
            self._reader, self._position, self._before = StepReader(self._folder), 0, None
        try:
            for step in self._reader.more(may_be_torn=True):
                if self._position == len(self._times) or self._times[self._position] != step.time:
                    self._write(step)
                self._position, self._before = self._position + 1, step
            self._write_evaluations()
        except (OverflowError, ValueError):
            raise UsageError(f"{self._folder}: its step log has a number that is too large") from None
        self._writer.flush()
        return finished

    def _write(self, step: StepRecord) -> None:
        if not self._position or self._position < len(self._times):
            # On this mark TensorBoard forgets what it has from this step on.
            restart = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(wall_time=step.time, step=step.step, session_log=restart))
            del self._times[self._position :]
            self._evaluated = {one for one in self._evaluated if one[0] < step.step}
        metrics = {f"training/{name}": value for name, value in (step.metrics or {}).items()}
        self._add(step.step, step.time, quantities(step, self._before)._asdict() | metrics)
        self._times.append(step.time)

    def _write_evaluations(self) -> None:
        for one in read_evaluations(self._folder):
            if self._before and one.step <= self._before.step:
                new = {name: value for name, value in one.metrics.items() if (one.step, name) not in self._evaluated}
                moment = self._times[min(max(one.step, 1), len(self._times)) - 1]
                self._add(one.step, moment, {f"evaluation/{name}": value for name, value in new.items()})
                self._evaluated.update((one.step, name) for name in new)

    def _add(self, step: int, moment: float, figures: Mapping[str, float | None]) -> None:
        if values := [
            Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items() if value is not None
        ]:
            self._writer.add_event(Event(wall_time=moment, step=step, summary=Summary(value=values)))
