"""Reads the user's files as documents in UTF-8, and holds out the end of their text."""

import codecs
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from steadystep.workloads.gpt.options import InputError

MAX_BYTES = 2**30  # each worker holds the whole corpus in memory
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_SAMPLES = 256

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FOLDER_SUFFIXES = (".txt", ".md", ".rst", ".jsonl", ".ndjson")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
_MARK = "\ufeff"


@dataclass(frozen=True)
class Split:
    """A corpus, divided into what is trained on and what is evaluated."""

    training: memoryview
    held_out: memoryview


def read_corpus(paths: Sequence[Path], text_field: str) -> bytes:
    """The documents in order, with a blank line between two."""
    return b"\n\n".join(read_documents(paths, text_field))


def read_documents(paths: Sequence[Path], text_field: str) -> list[bytes]:
    """Without paths, Python's language reference."""
    if not paths:
        from pydoc_data.topics import topics

        # Some topics are listed under two names.
        return [topic.encode() for topic in dict.fromkeys(topics.values())]
    try:
        files = [file for path in paths for file in _files(path)]
        size = sum(file.stat().st_size for file in files)
        if size > MAX_BYTES:
            raise InputError(f"--data holds {size:,} bytes, and the bundled trainer takes at most {MAX_BYTES:,}")
        return [document for file in files for document in _documents(file, text_field) if document]
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None


def split_corpus(corpus: bytes | memoryview, context: int, unit: str = "bytes") -> Split:
    """A sample is `context` units and the one after them. None is a target on both sides of the split."""
    samples = (len(corpus) - 1) // context
    if samples < 2:
        raise InputError(
            f"the data has {len(corpus)} {unit} of text, and --context {context} needs at least {2 * context + 1}"
        )
    held_out = min(max(1, int(samples * HELD_OUT_SHARE)), MAX_HELD_OUT_SAMPLES)
    cut = (samples - held_out) * context
    view = memoryview(corpus)
    return Split(view[: cut + 1], view[cut:])


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a regular file; every worker must be able to read the data from its start")
        return [path]
    files = sorted(file for file in _visible_files(path) if file.suffix.lower() in _FOLDER_SUFFIXES)
    if not files:
        raise InputError(f"{path}: no file in this folder ends in {', '.join(_FOLDER_SUFFIXES)}")
    return files


def _visible_files(root: Path) -> Iterator[Path]:
    """Follows links, but enters a folder once, and by its own name if it can."""
    waiting, entered = deque([root]), set()
    while waiting:
        if (real := (folder := waiting.popleft()).resolve()) in entered:
            continue
        entered.add(real)
        for entry in sorted(folder.iterdir()):
            # A ConfigMap has a second copy of each file in a hidden folder, and a volume has a folder only for root.
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            if not entry.is_dir():
                yield entry
            elif entry.is_symlink():
                waiting.append(entry)
            else:
                waiting.appendleft(entry)


def _documents(file: Path, text_field: str) -> Iterator[bytes]:
    text = _read_text(file)
    if file.suffix.lower() not in _JSON_LINES_SUFFIXES:
        yield text.strip("\n").encode()
        return
    # Not splitlines: it also breaks at characters that a JSON string may hold, such as U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if record := line.lstrip(_MARK).strip():
            yield _record_text(record, text_field, f"{file}, line {number}")


def _read_text(file: Path) -> str:
    if file.suffix.lower() in _COMPRESSED_SUFFIXES:
        raise InputError(f"{file}: compressed; unpack it first")
    raw = file.read_bytes()
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "UTF-8")
    try:
        text = _unix_lines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = _unix_lines(raw[: error.start].decode(encoding)).count("\n") + 1
        raise InputError(
            f"{file}, line {line}: byte 0x{raw[error.start]:02x} is not valid {encoding}; save the file as UTF-8"
        ) from None
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InputError(f"{file}, line {line}: a NUL byte; if this is text, save it as UTF-8")
    return text.lstrip(_MARK)


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _record_text(line: str, field: str, place: str) -> bytes:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise InputError(f"{place}: not JSON ({reason}); each line must be one whole object") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: not a JSON object; each line must be one, such as {json.dumps({field: '...'})}")
    if field not in record:
        raise InputError(f"{place}: no field {field!r} among {list(record)[:10]}; name the right one with --text-field")
    text = record[field]
    if not isinstance(text, str):
        raise InputError(f"{place}: field {field!r} is {json.dumps(text):.40}, not a string")
    try:
        return _unix_lines(text).strip("\n").encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: field {field!r} has half of a surrogate pair, {text[error.start]!a}") from None
