"""What happens when a script leaves its training loop early.

Python tells an iterator nothing about why: a `break` and an exception look the same. So leaving only saves, and the run
is complete once the script has ended cleanly.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from steadystep.contract.messages import Report
from steadystep.store import rename
from steadystep.training.base.errors import LeftAlone, Refusal
from steadystep.training.elastic.worker import Worker
from steadystep.training.link.base import Link
from steadystep.training.link.opening import refusals_reported
from steadystep.training.link.reporter import log

T = TypeVar("T")

_exit_calls: list[object] = []  # the codes that `sys.exit` was called with


class LoopExit:
    def __init__(self, worker: Worker, link: Link) -> None:
        self._worker, self._link = worker, link
        self.has_left = self._is_complete = False
        self._renames: tuple[tuple[str, str], ...] = ()
        self._problem: Exception | None = None
        self._saving: threading.Thread | None = None
        _note_exit_calls()

    def before_body(self) -> None:
        _exit_calls.clear()

    def leave(self) -> None:
        """While an iterator is being closed. Python would ignore an error from here, and one may be on its way."""
        # `sys.exit(0)` in the body, as on a signal, is no break.
        if self.has_left or (_exit_calls and not self._worker.has_stopped):
            return
        self.has_left, self._error_before = True, getattr(sys, "last_value", None)
        atexit.register(self._at_exit)
        all_have_left = threading.Event()
        if dist.is_initialized():
            # Peers may be waiting for this worker in the script's own collectives, until an exception has ended it.
            gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
            self._saving = threading.Thread(target=self._save, args=(all_have_left, gpu), daemon=True)
            self._saving.start()
            if all_have_left.wait(self._link.timeouts.silence):
                self._await_save()
        else:
            self._save(all_have_left)
        self._link.restore_signals()

    @property
    def awaits_peers(self) -> bool:
        """The script has gone on below the loop before they have left it too."""
        return self._saving is not None

    def _save(self, all_have_left: threading.Event, gpu: int = -1) -> None:
        try:
            with torch.cuda.device(gpu):
                self._renames = self._worker.leave_loop(all_have_left.set)
            if self._worker.has_stopped:
                _rename(self._renames)
                self._renames, self._is_complete = (), True
        except SystemExit as leaving:  # it has lost its seat meanwhile
            _exit_now(leaving.code)
        except Exception as problem:
            self._problem = problem.with_traceback(None)
        finally:
            all_have_left.set()

    def _await_save(self) -> None:
        if self._saving:
            self._saving.join()
        self._saving = None

    def come_back(self) -> None:
        """A later loop takes the next steps, as after `islice`."""
        if self.has_left:
            self._await_save()
            atexit.unregister(self._at_exit)
            self.has_left, self._renames, self._problem = False, (), None
            self._worker.withdraw_model()
            self._link.catch_signals()

    def finish(self) -> None:
        """No loop can come back any more."""
        if self.has_left and not (self._problem or self.awaits_peers) and self._link.report.phase != "finished":
            self._link.update(Report(renames_on_success=self._renames))
            self._worker.membership.finish()

    def _at_exit(self) -> None:
        has_failed = getattr(sys, "last_value", None) is not self._error_before or _exit_calls[-1:] not in (
            [],
            [0],
            [None],
        )
        if not has_failed:
            self._await_save()
        if has_failed and not self._is_complete:
            self._worker.withdraw_model()
        elif self._problem:
            self._fail(self._problem)
        elif self._link.elastic:
            self.finish()  # the agent makes the renames
        else:
            try:
                _rename(self._renames)
            except OSError as error:
                log.warning("steadystep: the run could not be marked as complete: %s", error)

    def _fail(self, problem: Exception) -> NoReturn:
        try:
            with refusals_reported(lambda: self._link):
                raise Refusal(str(problem)) if isinstance(problem, LeftAlone) else problem
        except SystemExit as leaving:
            _exit_now(leaving.code)
        except Exception:
            traceback.print_exc()
        _exit_now(1)


class StepIterator(Iterator[T]):
    """Sees a loop over it end, even though a variable or a progress bar still refers to it."""

    def __init__(self, steps: Generator[T, None, None], leave: Callable[[], None]) -> None:
        self._steps, self._leave = steps, leave
        atexit.register(_abandon, weakref.ref(steps))

    def __next__(self) -> T:
        return next(self._steps)

    def __iter__(self) -> Iterator[T]:
        """A generator for each loop, which only that loop holds."""
        for step in self._steps:
            try:
                yield step
            except GeneratorExit:
                if self._steps.gi_suspended:  # type: ignore[attr-defined]
                    self._leave()
                raise


class Abandoned(BaseException):
    """Thrown into the steps of a loop that is still open as the program ends."""


def _abandon(reference: "weakref.ref[Generator[object, None, None]]") -> None:
    """Later in Python's exit no thread can start, and cleaning up would hang."""
    if (steps := reference()) and steps.gi_suspended:  # type: ignore[attr-defined]
        with contextlib.suppress(Abandoned):
            steps.throw(Abandoned())


@contextlib.contextmanager
def body(loop_exit: LoopExit, leave: Callable[[], None]) -> Iterator[None]:
    """Around the `yield` that hands a step to the script."""
    loop_exit.before_body()
    try:
        yield
    except GeneratorExit:
        leave()
        loop_exit.finish()
        raise
    except Abandoned:
        if not loop_exit.has_left:
            log.warning(
                "steadystep: the script ended in the middle of training, so the run is not complete. To end it early, "
                "call run.stop(). A break is not seen through an enumerate(...) that is kept in a variable."
            )
        raise
    loop_exit.come_back()


def _note_exit_calls() -> None:
    """An exit handler is told nothing of the exit code."""
    if not hasattr(sys.exit, "__wrapped__"):
        stock = sys.exit

        @functools.wraps(stock)
        def noted(code: Any = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                _exit_calls.append(code)
            stock(code)

        sys.exit = noted


def _rename(renames: tuple[tuple[str, str], ...]) -> None:
    for source, destination in renames:
        rename(source, destination)


def _exit_now(code: object) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)
