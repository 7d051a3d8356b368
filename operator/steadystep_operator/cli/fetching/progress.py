"""A bar for the file that is arriving, on a terminal only."""

from collections.abc import Iterable, Iterator

from rich import progress as bars
from rich.console import Console

from steadystep_operator.cli.base.terminal import printable

_WORTH_A_BAR_BYTES = 2**16


def with_bar(name: str, size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    console = Console(stderr=True)
    if size < _WORTH_A_BAR_BYTES or not (console.file.isatty() and console.is_interactive):
        yield from pieces
        return
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(24), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
    with bars.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(printable(name), total=size)
        for piece in pieces:
            bar.advance(task, len(piece))
            yield piece
