"""Bytes as text with Unix line ends, a block at a time."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from steadystep.workloads.gpt.corpus.files import BadData

MARK = "\ufeff"
BLOCK_BYTES = 2**16
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
)


def encoding_of(start: bytes) -> str:
    return next((name for mark, name in _MARKS if start.startswith(mark)), "UTF-8")


def read_blocks(file: BinaryIO, end: int | None = None) -> Iterator[bytes]:
    while block := file.read(BLOCK_BYTES if end is None else min(BLOCK_BYTES, end - file.tell())):
        yield block


def decoded(blocks: Iterator[bytes]) -> Iterator[str]:
    """Without the byte-order mark."""
    first = next(blocks, b"")
    encoding, line, has_begun = encoding_of(first), 1, False
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for block in itertools.chain([first], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            held_back = "\r" * (decoder.getstate()[1] & 1)
            line += unix_lines(held_back + error.object[: error.start].decode(encoding)).count("\n")
            problem = f"byte 0x{error.object[error.start]:02x} is not valid {encoding}; save the file as UTF-8"
            raise BadData(problem, line) from None
        if (nul := text.find("\0")) >= 0:
            raise BadData("a NUL byte; if this is text, save it as UTF-8", line + text.count("\n", 0, nul))
        line += text.count("\n")
        if text := text if has_begun else text.lstrip(MARK):
            has_begun = True
            yield text


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def lines(texts: Iterable[str]) -> Iterator[str]:
    """Each with its end."""
    begun: list[str] = []
    for text in texts:
        # Not splitlines: it also breaks at characters that a JSON string may hold, such as U+2028.
        *ended, rest = text.split("\n")
        for line in ended:
            yield "".join([*begun, line, "\n"])
            begun = []
        begun.append(rest)
    if last := "".join(begun):
        yield last


def trimmed(texts: Iterable[str]) -> Iterator[str]:
    """Without the line ends before the first character and after the last. No part is empty."""
    has_begun, line_ends = False, 0
    for text in texts:
        text = text if has_begun else text.lstrip("\n")
        if body := text.rstrip("\n"):
            yield from ("\n" * min(BLOCK_BYTES, left) for left in range(line_ends, 0, -BLOCK_BYTES))
            yield body
            has_begun, line_ends = True, 0
        line_ends += len(text) - len(body)


def peek(texts: Iterator[str]) -> tuple[str, Iterator[str]]:
    """How the text begins, after any white space; and all of it."""
    seen = []
    for text in texts:
        seen.append(text)
        if not text.isspace():
            break
    return "".join(seen).lstrip(), itertools.chain(seen, texts)
