"""The documents of a corpus: a text file is one, and so is a record's text."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator

from steadystep.workloads.gpt.corpus.files import BadData, Format
from steadystep.workloads.gpt.corpus.pieces import Piece, located, read_records, read_text
from steadystep.workloads.gpt.corpus.records import Record
from steadystep.workloads.gpt.corpus.text import trimmed, unix_lines

Document = Iterable[str]  # in parts, since one may be larger than the memory. They are read before the next document


def default_documents() -> list[Document]:
    """Python's language reference."""
    from pydoc_data.topics import topics

    # Some topics are listed under two names.
    return [[topic] for topic in dict.fromkeys(topics.values())]


def documents(pieces: Iterable[Piece], field: str, on_no_text: Callable[[Piece], None]) -> Iterator[Document]:
    """None is empty. `on_no_text` is called for each record that is passed over."""
    for piece in pieces:
        if piece.file.format is Format.TEXT:
            if first := next(parts := _whole_text(piece), None):
                yield itertools.chain([first], parts)
            continue
        try:
            for record in read_records(piece, field):
                if text := _text_of(record, field):
                    yield [text]
                else:
                    on_no_text(piece)
        except BadData as problem:
            raise located(problem, piece) from None


def _whole_text(piece: Piece) -> Iterator[str]:
    try:
        yield from trimmed(read_text(piece))
    except BadData as problem:
        raise located(problem, piece) from None


def _text_of(record: Record, field: str) -> str:
    text, number, unit = record
    if text is None:
        return ""
    return checked_text(text, f"field {field!r}", number, unit).strip("\n")


def checked_text(value: object, name: str, number: int | None = None, unit: str = "line") -> str:
    """A record's value as text with Unix line ends."""
    if not isinstance(value, str):
        raise BadData(f"{name} is {json.dumps(value, default=str):.40}, not a string", number, unit)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadData(f"{name} has half of a surrogate pair, {value[error.start]!a}", number, unit) from None
    return unix_lines(value)
