"""Documents as one run of bytes or tokens, and that as windows."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from steadystep.workloads.gpt.corpus.documents import Document

_TOKENIZED_CHARACTERS = 2**20  # a tokenizer needs about a hundred times its input in memory


@dataclass(frozen=True)
class Encoding:
    units: str  # their name
    typecode: str  # of one, as `array` has it
    encode: Callable[[Iterable[Document]], Iterator[bytes]]

    @property
    def width(self) -> int:
        return array(self.typecode).itemsize


def _as_bytes(documents: Iterable[Document]) -> Iterator[bytes]:
    for number, document in enumerate(documents):
        if number:
            yield b"\n\n"
        yield from map(str.encode, document)


BYTES = Encoding("bytes", "B", _as_bytes)


def as_tokens(tokenize: Callable[[str], list[int]], end_of_text: int | None) -> Encoding:
    def encode(documents: Iterable[Document]) -> Iterator[bytes]:
        for document in documents:
            yield from (array("i", tokenize(passage)).tobytes() for passage in _passages(document))
            if end_of_text is not None:
                yield array("i", [end_of_text]).tobytes()

    return Encoding("tokens", "i", encode)


def windows(encoded: Iterable[bytes], context: int, width: int) -> Iterator[bytes]:
    """Each is `context` units and the one after them. What does not fill a last one is dropped."""
    rest, stride = b"", context * width
    for part in encoded:
        rest += part
        starts = range(0, len(rest) - stride, stride)
        yield from (rest[start : start + stride + width] for start in starts)
        rest = rest[len(starts) * stride :]


def _passages(document: Document) -> Iterator[str]:
    """Cut at line ends, and at the same places however the document comes in parts."""
    text = ""
    for part in document:
        text, start = text + part, 0
        while len(text) - start > _TOKENIZED_CHARACTERS:
            end = start + _TOKENIZED_CHARACTERS
            end = text.rfind("\n", start, end) + 1 or end
            yield text[start:end]
            start = end
        text = text[start:]
    yield text
