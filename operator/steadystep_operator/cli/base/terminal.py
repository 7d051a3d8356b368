"""Keeps text from files, scripts and clusters from acting on the terminal."""

import unicodedata

_BIDIRECTIONAL_CONTROLS = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]))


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
