"""Durations and tables as text."""

from collections.abc import Iterator, Sequence

from steadystep_operator.cli.base.terminal import printable


def duration(seconds: float) -> str:
    """In its two largest units, as kubectl writes an age."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    if hours:
        return f"{hours}h{minutes}m"
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"


def columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """No cell can start a row of its own."""
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
