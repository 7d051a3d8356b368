"""What the trainer says of its corpus."""

from collections import Counter
from typing import NamedTuple

from steadystep.workloads.gpt.corpus.files import DataFile, Format
from steadystep.workloads.gpt.corpus.finding import Corpus

_NAMED = 5


class Report(NamedTuple):
    read: str
    warnings: list[str]


def report(corpus: Corpus, without_text: Counter[DataFile]) -> Report:
    files, warnings = corpus.files, []
    if passed := [f"{path} ({reason})" for path, reason in corpus.passed_over]:
        warnings.append(f"passed over {counted(len(passed), 'file')}: {_some(passed)}")
    if without_text:
        places = _some([f"{count:,} in {file.path}" for file, count in without_text.items()])
        records = counted(without_text.total(), "record")
        warnings.append(f"passed over {records} with no text in {corpus.text_field!r}: {places}")
    if corpus.field_was_named and all(file.format is Format.TEXT for file in files):
        warnings.append("--text-field is not used: all is read as plain text. Records need a suffix such as .jsonl")
    if not files:
        return Report("Data: Python's language reference", warnings)
    kinds = ", ".join(counted(count, f"{kind} file") for kind, count in Counter(file.format for file in files).items())
    names = _some([str(file.path) for file in files])
    return Report(f"Data: {kinds}, {sum(file.size for file in files):,} bytes: {names}", warnings)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f", and {len(names) - _NAMED:,} more" if names[_NAMED:] else "")
