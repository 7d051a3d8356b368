"""Ends a step that is far overdue."""

import contextlib
import faulthandler
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NoReturn

import steadystep
from steadystep.contract.messages import MAX_TEXT, Report
from steadystep.training.base.options import RunOptions
from steadystep.training.comm.group import Group
from steadystep.training.link.reporter import Reporter, log

_TIMES_THE_SLOWEST, _STEPS_REMEMBERED = 10, 1000
_NOT_THE_SCRIPTS = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(steadystep.__file__).parent), "<")


class Stage(Enum):
    COMPUTING = auto()  # in the loader or the loss
    IN_SCRIPT = auto()  # in a loop of the script's own, where the loss cannot be told from the body
    AWAITING_BODIES = auto()  # of its peers' loops, which may take as long as they like
    AWAITING_GRADIENTS = auto()  # of peers that have all begun the step


@dataclass
class _Watched:
    stage: Stage
    step: int
    group: Group
    since: float


class HangWatch:
    """A worker that waits too long gives its group up. One that is stuck then sees its generation revoked, and ends.

    So a worker is replaced only if peers wait for it: when all are slow, as on stalled storage, none is.
    """

    def __init__(
        self,
        options: RunOptions,
        reporter: Reporter,
        end_process: Callable[[str | None], NoReturn],
        *,
        in_framework: bool,
    ) -> None:
        """`end_process` is called on this watch's thread, with why; or with None if the worker was told to stop."""
        self._options, self._reporter, self._link, self._end_process = options, reporter, reporter.link, end_process
        self._in_framework = in_framework
        self._explicit = options.job.step_timeout_seconds
        self._seconds: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._warm_group: Group | None = None
        self._watched: _Watched | None = None
        self._lock = threading.Lock()  # holds a worker that wakes up while it is being ended
        self._stop_seen: float | None = None
        self._thread, self._closed = threading.get_ident(), threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def during(self, stage: Stage, step: int, group: Group) -> Iterator[None]:
        self.enter(stage, step, group)
        try:
            yield
        finally:
            self.leave()

    def enter(self, stage: Stage, step: int, group: Group) -> None:
        self._watched = _Watched(stage, step, group, time.monotonic())

    def leave(self) -> None:
        with self._lock:
            self._watched = None
            if self._link.report.overdue:
                self._link.update(Report(overdue=None))

    def step_finished(self, seconds: float, group: Group) -> None:
        """`seconds` are those of the slowest worker, so all have the same limit."""
        if group is self._warm_group or not self._seconds:
            self._seconds.append(seconds)
        self._warm_group = group

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(self._link.timeouts.heartbeat / 4):
            with self._lock:
                if watched := self._watched:
                    self._look_at(watched, time.monotonic())

    def _look_at(self, watched: _Watched, now: float) -> None:
        link, seconds, slowest = self._link, now - watched.since, max(self._seconds.copy(), default=0)
        least = link.timeouts.step if watched.group is self._warm_group else link.timeouts.first_step
        limit = self._explicit or max(least, _TIMES_THE_SLOWEST * slowest)
        acts = (self._options.enforces and watched.stage is not Stage.IN_SCRIPT) or self._explicit is not None
        self._stop_seen = (self._stop_seen or now) if link.must_stop else None
        is_late_to_stop = min(seconds, now - (self._stop_seen or now)) > link.timeouts.silence + 2 * slowest

        if watched.stage not in (Stage.COMPUTING, Stage.IN_SCRIPT):
            # A little later than the limit, so that the one who is stuck has shown where.
            has_waited = (
                acts and watched.stage is Stage.AWAITING_GRADIENTS and seconds > limit + link.timeouts.heartbeat
            )
            if has_waited or is_late_to_stop:
                watched.group.give_up(f"a peer has not finished step {watched.step} after {seconds:.0f} s")
        elif is_late_to_stop:
            self._show(watched, seconds)
            self._end_process(None)
        elif seconds > limit and (acts or self._options.verifies):
            message = self._show(watched, seconds)
            # With no peer that waits, only the job's own word or an hour is proof of a hang.
            patience = 2 * limit + link.timeouts.silence if self._explicit else max(limit, link.timeouts.collective)
            if acts and (link.is_given_up() or seconds > patience):
                problem = f"{message} It is taken to hang, and is ended. For slower steps, raise stepTimeoutSeconds."
                log.error("steadystep: error: %s", problem)
                self._end_process(problem[-MAX_TEXT:])
            # Its peers are in a framework's collective and cannot give up. This has all of them save and relaunch.
            if acts and self._in_framework and link.relaunches and watched.group.size > 1:
                link.update(Report(phase="broken"))

    def _show(self, watched: _Watched, seconds: float) -> str:
        if message := self._link.report.overdue:
            return message
        stack = traceback.extract_stack(sys._current_frames()[self._thread])
        own = [frame for frame in stack if not frame.filename.startswith(_NOT_THE_SCRIPTS)]
        places = dict.fromkeys(f"{frame.name} ({frame.filename}:{frame.lineno})" for frame in (*own[-1:], stack[-1]))
        where = ", and within that in ".join(places)
        message = f"Worker {watched.group.rank} is {seconds:.0f} s into step {watched.step}, in {where}."[:MAX_TEXT]
        self._reporter.warn("StepOverdue", message)
        faulthandler.dump_traceback(2, all_threads=True)
        self._link.update(Report(overdue=message))
        return message
