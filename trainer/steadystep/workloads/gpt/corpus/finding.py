"""Which files make up a corpus, and in which format each is read."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from steadystep.contract.settings import SettingError
from steadystep.store import Location, locate
from steadystep.workloads.gpt.corpus.files import (
    SUFFIXES,
    BadData,
    DataFile,
    Format,
    is_compressed,
    os_errors_explained,
    unpacked_name,
)
from steadystep.workloads.gpt.corpus.listing import Entry, Folder, expand
from steadystep.workloads.gpt.corpus.pieces import Piece, read_records, read_text
from steadystep.workloads.gpt.corpus.records import delimiter_of
from steadystep.workloads.gpt.corpus.text import peek
from steadystep.workloads.gpt.options import InputError

# A folder that has data only in such files is read whole, README and all, or runs that 0.1 began could not resume.
_FIRST_SUFFIXES = (".txt", ".md", ".rst", ".jsonl", ".ndjson")
_MAYBE_METADATA = (".json", ".csv", ".tsv")
_UNREADABLE_SUFFIXES = (".bz2", ".xz", ".zip", ".tar", ".tgz", ".7z", ".lz4", ".arrow")
_NOTICE = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation)([-_.]\w+)?(\.(txt|md|rst))?", re.I)


@dataclass
class Corpus:
    text_field: str
    files: list[DataFile] = field(default_factory=list)
    passed_over: list[tuple[Location, str]] = field(default_factory=list)  # each with the reason
    field_was_named: bool = False


def find_corpus(places: Sequence[str], text_field: str | None) -> Corpus:
    corpus = Corpus(text_field or "text", field_was_named=text_field is not None)
    try:
        with os_errors_explained():
            for found in (one for place in places for one in expand(locate(place, "--data"))):
                if isinstance(found, Folder):
                    _add_folder(corpus, found, text_field)
                else:
                    corpus.files.append(_named_file(found, text_field))
    except SettingError as error:
        raise InputError(str(error)) from None
    return corpus


def _named_file(entry: Entry, text_field: str | None) -> DataFile:
    path, size = entry
    if size is None:
        raise InputError(f"{path}: not a regular file; every worker must be able to read the data from its start")
    if _suffix(path) in _UNREADABLE_SUFFIXES:
        raise InputError(f"{path}: {_suffix(path)} is not read; unpack or convert it. gzip and zstd are read")
    kind = SUFFIXES.get(_suffix(path)) or (_format_within(entry, text_field) if text_field else None)
    return DataFile(path, size, kind or Format.TEXT)


def _add_folder(corpus: Corpus, folder: Folder, text_field: str | None) -> None:
    paths = {entry.path for entry in folder.entries}
    has_plain_data = any(_is_of_first_release(path) and not _is_notice(path) for path in paths)
    files, unread_data = list[DataFile](), list[InputError]()
    for entry in folder.entries:
        path, suffix = entry.path, _suffix(entry.path)
        kind = SUFFIXES.get(suffix) or (None if suffix else _format_within(entry, corpus.text_field))
        if suffix in _UNREADABLE_SUFFIXES:
            unread_data.append(InputError(f"{path}: {suffix} is not read; unpack or convert it"))
        if kind is None or (entry.size is None and not _is_of_first_release(path)):
            corpus.passed_over.append((path, "of no format that is read"))
        elif not (suffix or text_field):
            unread_data.append(InputError(f"{path}: it holds records; name their field with --text-field"))
            corpus.passed_over.append((path, "no suffix, and no --text-field"))
        elif is_compressed(path) and path.parent / unpacked_name(path).name in paths:
            corpus.passed_over.append((path, "it is there unpacked too"))
        else:
            file = _named_file(entry, text_field)
            # Opening each of a thousand compressed shards would only delay the start.
            is_doubtful = suffix in _MAYBE_METADATA and (has_plain_data or not is_compressed(path))
            if (is_doubtful or not suffix) and (problem := _first_problem(file, corpus.text_field)):
                unread_data.append(problem.in_file(path))
                corpus.passed_over.append((path, str(problem).partition(";")[0]))
            else:
                files.append(file)
    data = [file for file in files if not _is_notice(file.path)]
    if unread_data and not data:
        raise unread_data[0]
    if not files:
        raise InputError(f"{folder.path}: no file in this folder ends in {', '.join(SUFFIXES)}")
    if all(_is_of_first_release(file.path) for file in data):
        corpus.files += files
    else:
        corpus.files += data
        corpus.passed_over += [(file.path, "it is about the data") for file in files if _is_notice(file.path)]


def _format_within(entry: Entry, text_field: str) -> Format | None:
    """Of a file whose name does not tell, if it holds records."""
    if not entry.size:
        return None
    try:
        start, _ = peek(read_text(Piece(DataFile(entry.path, entry.size, Format.TEXT))))
    except (BadData, PermissionError):
        return None
    if re.match(r'(\[\s*)?\{\s*"', start):
        return Format.JSON
    return Format.CSV if delimiter_of(start.partition("\n")[0], text_field) else None


def _first_problem(file: DataFile, text_field: str) -> BadData | None:
    try:
        with contextlib.closing(read_records(Piece(file), text_field)) as records:
            return None if next(records, None) else BadData("no records")
    except BadData as problem:
        return problem


def _suffix(path: Location) -> str:
    return unpacked_name(path).suffix.lower()


def _is_of_first_release(path: Location) -> bool:
    return _suffix(path) in _FIRST_SUFFIXES and not is_compressed(path)


def _is_notice(path: Location) -> bool:
    return SUFFIXES.get(_suffix(path), Format.TEXT) is Format.TEXT and _NOTICE.fullmatch(path.name) is not None
