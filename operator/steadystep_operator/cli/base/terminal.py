"""Text for a terminal: durations, tables, and nothing from files, scripts or clusters that could act on it."""

import unicodedata
from collections.abc import Iterator, Sequence

_BIDIRECTIONAL_CONTROLS = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]))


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


def printable(text: str) -> str:
    """Spell out control characters, other than newline and tab."""
    if text.isprintable():
        return text
    return "".join(character if _is_plain(character) else ascii(character)[1:-1] for character in text)


def last_state(line: str) -> str:
    """Of a progress bar that draws over itself, only what a terminal would be left with."""
    return line.rstrip("\r\n").rpartition("\r")[2]


def _is_plain(character: str) -> bool:
    if character in "\n\t":
        return True
    return unicodedata.category(character) not in ("Cc", "Cs") and character not in _BIDIRECTIONAL_CONTROLS
