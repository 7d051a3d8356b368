"""One field of each record of a JSON, CSV or Parquet file, as whatever value it has."""

import contextlib
import csv
import itertools
import json
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, NamedTuple

from steadystep.workloads.gpt.corpus.files import BadData, extra_needed
from steadystep.workloads.gpt.corpus.text import MARK, lines, peek

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 2**26  # characters. A quote that is never closed takes in the rest of the file
_DEEPEST = 200  # levels of a JSON array
_PARQUET_ROWS, _PARQUET_BUFFER_BYTES = 64, 2**20


class Record(NamedTuple):
    value: Any
    number: int
    unit: str = "line"


def json_records(texts: Iterator[str], field: str, *, may_be_array: bool) -> Iterator[Record]:
    start, texts = peek(texts)
    for number, record in (_json_array if may_be_array and start.startswith("[") else _json_lines)(texts):
        if not isinstance(record, dict):
            raise BadData(f"not a JSON object; each record must be one, such as {json.dumps({field: '...'})}", number)
        if field not in record:
            raise _no_field(field, record, number)
        yield Record(record[field], number)


def csv_records(texts: Iterator[str], field: str) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    remaining = lines(texts)
    blank, header = next(((count, line) for count, line in enumerate(remaining) if _has_cells(line)), (0, ""))
    if not header:
        return
    delimiter = delimiter_of(header, field) or max(_DELIMITERS, key=header.count)
    if field not in (names := _names(header, delimiter)):
        raise _no_field(field, names, blank + 1)
    if names.count(field) > 1:
        raise BadData(f"{names.count(field)} columns are named {field!r}", blank + 1)
    column, rows, number = names.index(field), csv.reader(remaining, delimiter=delimiter, strict=True), blank + 2
    try:
        for row in rows:
            if any(map(str.strip, row)):
                if len(row) <= column or any(row[len(names) :]):
                    problem = f"the header has {len(names)} cells, and this row {len(row)}"
                    raise BadData(f"{problem}; a text with {delimiter!r} or a line end needs quotes", number)
                yield Record(row[column], number)
            number = blank + 2 + rows.line_num
    except csv.Error as error:
        raise BadData(f"not CSV ({error}); close each quote, and double those within a text", number) from None


def delimiter_of(header: str, field: str) -> str | None:
    """The one by which this line names the field."""
    return next((one for one in _DELIMITERS if field in _names(header, one)), None)


def parquet_records(file: BinaryIO, field: str, part: slice) -> Iterator[Record]:
    """`part` gets the row groups that begin within it, as if all were of one size."""
    with extra_needed():
        import pyarrow
        from pyarrow import parquet
    size = file.seek(0, 2)
    try:
        table = parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        if field not in table.schema_arrow.names:
            raise _no_field(field, table.schema_arrow.names, None)
        before = 0
        for group in range(table.num_row_groups):
            if part.start <= group * size // table.num_row_groups < (part.stop or size):
                batches = table.iter_batches(_PARQUET_ROWS, [group], [field], use_threads=False)
                values = itertools.chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
                yield from (Record(value, number, "row") for number, value in enumerate(values, before + 1))
            before += table.metadata.row_group(group).num_rows
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # the disk's or the store's. pyarrow's own have no number
            raise
        raise BadData(f"not Parquet, or damaged ({' '.join(str(error).split()):.200})") from None


def _json_lines(texts: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(texts), 1):
        if record := line.lstrip(MARK).strip():
            try:
                yield number, json.loads(record)
            except json.JSONDecodeError as error:
                problem = f"not JSON ({error.msg}: column {error.colno})"
                raise BadData(f"{problem}; give one object a line, or an array of them", number) from None
            except (ValueError, RecursionError):
                raise BadData("not JSON that can be read: too deep, or too long a number", number) from None


def _json_array(texts: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each item with the line on which it ends. Not ijson's `items`, whose memory is the square of the depth."""
    with extra_needed():
        import ijson
    item, depth = ijson.ObjectBuilder(), 0
    for number, event, value in _json_events(ijson, texts):
        around = depth
        depth += event.startswith("start_") - event.startswith("end_")
        if depth > _DEEPEST:
            raise BadData("not JSON that can be read: too deep", number)
        if not (around or event == "start_array"):
            raise BadData("not JSON (more follows the array)", number)
        if around and depth:
            item.event(event, value)
            if depth == 1:
                yield number, item.value
                item = ijson.ObjectBuilder()


def _json_events(ijson: Any, texts: Iterator[str]) -> Iterator[tuple[int, str, Any]]:
    """Each with its line. ijson counts none, so it gets at most one at a time."""
    events, number = ijson.sendable_list(), 1
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    try:
        for text in texts:
            for line in text.encode().splitlines(keepends=True):
                parser.send(line)
                yield from ((number, event, value) for event, value in events)
                events.clear()
                number += line.endswith(b"\n")
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        reason = str(error).partition("\n")[0]
        raise BadData(f"not JSON ({reason:.100})", number) from None
    finally:
        with contextlib.suppress(ijson.JSONError):  # when left early, it finds the array unfinished
            parser.close()


def _has_cells(line: str) -> bool:
    return bool(line.strip(f"{_DELIMITERS} \n"))


def _names(header: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])]


def _no_field(field: str, names: Collection[str], line: int | None) -> BadData:
    found = [name[:40] for name in itertools.islice(names, 10)]
    return BadData(f"no field {field!r} among {found}; name the right one with --text-field", line)
