"""Reads CSV files as editors and spreadsheets save them."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_DELIMITERS = ",;\t|"
_LARGEST = 1e100
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # may be thousands, or a fraction
_DECIMAL_COMMA = re.compile(r"\d+,\d+([eE][-+]?\d+)?")


class TableError(Exception):
    """A mistake in a workload or a profile."""


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: Mapping[str, str]
    has_decimal_commas: bool

    def mistake(self, column: str, problem: str) -> TableError:
        return TableError(f"{self.path}, row {self.line}, column {column}: {problem}")

    def text(self, column: str) -> str:
        if not (text := self.cells.get(column)):
            raise self.mistake(column, "it is empty")
        return text

    def number(self, column: str, least: float = 0, most: float = _LARGEST) -> float:
        text = self.text(column)
        if most >= 1000 and _GROUPED.fullmatch(text) and ("." if self.has_decimal_commas else ",") in text:
            raise self.mistake(column, f"{text!r} can be read in two ways; write thousands with no separator")
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if math.isnan(number):
            raise self.mistake(column, f"{text!r} is not a plain number")
        if not least <= number <= most:
            raise self.mistake(column, f"{text} is not between {least:g} and {most:g}")
        return number

    def count(self, column: str) -> int:
        if not (number := self.number(column, 1, 2**24)).is_integer():
            raise self.mistake(column, f"{self.text(column)} is not a whole number")
        return int(number)


def read_table(path: Path, columns: Sequence[str]) -> list[Row]:
    """The rows below the header, which is the first line that names these columns. Others are skipped."""
    text = _text(path)
    tables = {delimiter: list(_lines(path, text, delimiter)) for delimiter in _DELIMITERS}
    starts = [(delimiter, at) for delimiter, lines in tables.items() for at in range(min(len(lines), 20))]
    if not starts:
        raise TableError(f"{path}: it is empty; it needs the columns {', '.join(columns)}")
    delimiter, at = max(starts, key=lambda s: len({*columns} & {*map(_name, tables[s[0]][s[1]][1])}))
    (line, titles), *lines = tables[delimiter][at:]
    header = [_name(title) for title in titles]
    for column in columns:
        if header.count(column) != 1:
            problem = "it is there twice" if column in header else f"it is missing; needed are {', '.join(columns)}"
            raise TableError(f"{path}, row {line}, column {column}: {problem}")
    rows, every_cell = [], (cell for _, cells in lines for cell in cells)
    has_decimal_commas = any(_DECIMAL_COMMA.fullmatch(cell) and not _GROUPED.fullmatch(cell) for cell in every_cell)
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise TableError(f"{path}, row {line}, column {len(header) + 1}: the header has only {len(header)} columns")
        if cells != titles:  # files that were joined repeat it
            rows.append(Row(path, line, dict(zip(header, cells, strict=False)), has_decimal_commas))
    if not rows:
        raise TableError(f"{path}: it has no rows below the header")
    return rows


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TableError(f"{path}: {error.strerror}") from None
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text.rstrip("\x1a"), newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip().lstrip("\ufeff") for cell in cells]) and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TableError(f"{path}, row {reader.line_num}: {error}") from None


def _name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.lower())
