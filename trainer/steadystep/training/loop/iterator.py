"""What a script's training loop iterates over."""

import atexit
import contextlib
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import TypeVar

from steadystep.training.base.errors import Refusal
from steadystep.training.link.reporter import log
from steadystep.training.loop.break_detection import loop_frame

T = TypeVar("T")


class StepIterator(Iterator[T]):
    """Closes the generator when a loop over it is left, even though a variable or a progress bar still refers to it."""

    def __init__(
        self, steps: Generator[T, None, None], refusals_reported: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._steps, self._refusals_reported = steps, refusals_reported
        self._was_left = False
        atexit.register(_abandon, weakref.ref(steps))

    def __next__(self) -> T:
        if self._was_left:
            with self._refusals_reported():
                raise Refusal("A Run trains once, and the loop over this one was left. Train it all in one loop.")
        return next(self._steps)

    def __iter__(self) -> Iterator[T]:
        """A generator for each loop, which only that loop holds."""
        while True:
            try:
                step = next(self)
            except StopIteration:
                return
            asked_at = _position(sys._getframe())
            try:
                yield step
            except GeneratorExit:
                # islice and zip let go within the instruction that asks for a step. A later loop may take the rest.
                if _position(sys._getframe()) != asked_at:
                    self._was_left = True
                    self._steps.close()
                raise


def _position(inner: FrameType) -> tuple[int, int] | None:
    frame = loop_frame(inner)
    return (id(frame), frame.f_lasti) if frame else None


def _abandon(reference: "weakref.ref[Generator[object, None, None]]") -> None:
    """Later in Python's exit no thread can start, and cleaning up would hang."""
    if (steps := reference()) and steps.gi_suspended:  # type: ignore[attr-defined]
        log.warning(
            "steadystep: the script ended in the middle of training, so the run is not complete. For a break to be "
            "seen, do not keep an iterator such as enumerate(...) in a variable or in a progress bar."
        )
        with contextlib.suppress(SystemExit):
            steps.throw(SystemExit())
