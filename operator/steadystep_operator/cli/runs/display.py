"""Shows a local run: a live bar on a terminal, plain lines elsewhere."""

import contextlib
import io
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console

from steadystep.contract.messages import Progress, Resize
from steadystep_operator.cli.base.terminal import last_state, printable

_LINE_SECONDS = 5.0


class PlainDisplay:
    def __init__(self) -> None:
        self._shown_step = -1
        self._next_line = 0.0

    def say(self, text: str) -> None:
        print(printable(text), flush=True)

    def show_worker_line(self, line: bytes) -> None:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()

    def resized(self, resize: Resize) -> None:
        self.say(
            f"resized after step {resize.after_step}: {resize.from_world_size} -> {resize.to_world_size} workers "
            f"({resize.cause}), a pause of {resize.pause_seconds:.2f} s"
        )

    def progress(self, progress: Progress) -> None:
        is_due = time.monotonic() >= self._next_line or progress.step == progress.total_steps
        if is_due and progress.step != self._shown_step and progress.learning_rate is not None:
            self._shown_step, self._next_line = progress.step, time.monotonic() + _LINE_SECONDS
            self.say(f"step {progress.step}/{progress.total_steps or '?'}  {_figures(progress)}")


class LiveDisplay(PlainDisplay):
    def __init__(self, bar: bars.Progress) -> None:
        super().__init__()
        self._bar = bar
        self._task = bar.add_task("starting", total=None)

    def say(self, text: str) -> None:
        self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show_worker_line(self, line: bytes) -> None:
        self.say(last_state(line.decode(errors="replace")))

    def progress(self, progress: Progress) -> None:
        self._bar.update(
            self._task, total=progress.total_steps or None, completed=progress.step, description=_figures(progress)
        )


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def drop_unwritable_output() -> None:
    """Ctrl-C also ends a `tee`, and a hang-up takes the terminal away, just when the run has a checkpoint to save."""
    file = io.BufferedWriter(_LossyFile(sys.stdout.fileno(), "w", closefd=False))
    sys.stdout = io.TextIOWrapper(file, sys.stdout.encoding, sys.stdout.errors, line_buffering=True)


@contextlib.contextmanager
def open_display(*, live: bool) -> Iterator[PlainDisplay]:
    console = Console()
    if not (live and console.file.isatty() and console.is_interactive):
        yield PlainDisplay()
        return
    columns = (bars.BarColumn(24), bars.MofNCompleteColumn(), "{task.description}", bars.TimeRemainingColumn())
    with bars.Progress(*columns, console=console, refresh_per_second=5) as bar:
        yield LiveDisplay(bar)


def _figures(progress: Progress) -> str:
    workers = f"workers {progress.world_size}"
    if progress.learning_rate is None:
        return workers
    loss = "-" if progress.loss is None else f"{progress.loss:.4f}"
    return f"loss {loss}  lr {progress.learning_rate:.2e}  {workers}"
