"""Gives TensorBoard, W&B and the like one continuous run, whichever worker is the main one."""

import atexit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from steadystep.training.base.errors import Refusal


@dataclass
class _Seat:
    """This worker's."""

    run_id: str = ""  # only the main worker has one
    step: int = 0  # the last that was made
    first: int = 1  # the first of which a new writer will hear


_seat = _Seat()
_trackers: list["Tracker"] = []


class Tracker:
    """Stands for what `open(id, step)` returns, which is opened on the main worker alone. Call it on every worker.

    `id` is the same throughout a run. `step` is the first that will be logged: what is there from that one on is void.
    """

    def __init__(self, open: Callable[[str, int], Any]) -> None:
        if not callable(open):
            raise Refusal("Tracker takes a function of (id, step) that opens the writer, not the writer itself.")
        self._open, self._writer = open, None
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []  # of this step, if it is not the main one
        _trackers.append(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not _seat.run_id:
                return self._calls.append((name, args, kwargs))
            if self._writer is None:
                if name in _CLOSERS:
                    return None
                self._writer = self._open(_seat.run_id, _seat.first)
                # Last in, so that it comes before the exit handlers of the writer's own library.
                atexit.register(self._close)
            return self._close(*args, **kwargs) if name in _CLOSERS else getattr(self._writer, name)(*args, **kwargs)

        return call

    def _close(self, *args: Any, **kwargs: Any) -> None:
        writer, self._writer = self._writer, None
        if name := next((name for name in _CLOSERS if hasattr(writer, name)), None):
            getattr(writer, name)(*args, **kwargs)


_CLOSERS = ("close", "finish", "end_run")


def take_seat(step: int, run_id: str) -> None:
    """In a new group, or after going back, which has made this many steps. Only the main worker has a `run_id`."""
    has_moved = step != _seat.step or (_seat.run_id and _seat.run_id != run_id)
    _seat.run_id, _seat.step, _seat.first = run_id, step, step
    for tracker in _trackers:
        if has_moved:
            tracker._close()
            tracker._calls.clear()
        while run_id and tracker._calls:  # the last main worker may have died before it had made these
            name, args, kwargs = tracker._calls.pop(0)
            getattr(tracker, name)(*args, **kwargs)
    end_body()


def begin_body(step: int) -> None:
    """The step's vote has shown that the main worker is through the body before."""
    _seat.step = _seat.first = step
    for tracker in _trackers:
        tracker._calls.clear()


def end_body() -> None:
    _seat.first = _seat.step + 1
    for tracker in _trackers:
        if flush := getattr(tracker._writer, "flush", None):
            flush()


def close_all() -> None:
    for tracker in _trackers:
        tracker._close()


def begin_run() -> None:
    """A process may make several, one after another."""
    close_all()
    _seat.run_id, _seat.step, _seat.first = "", 0, 1
