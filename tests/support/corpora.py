"""Corpora in each format, and what the bundled trainer makes of them."""

import csv
import gzip
import io
import json
import sys

import pyarrow
from pyarrow import parquet

from steadystep.workloads.gpt.corpus.documents import default_documents, documents
from steadystep.workloads.gpt.corpus.finding import find_corpus
from steadystep.workloads.gpt.corpus.packing import BYTES
from steadystep.workloads.gpt.corpus.pieces import Piece
from steadystep.workloads.gpt.corpus.split import split_corpus

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def _csv(records):
    writer = csv.DictWriter(text := io.StringIO(), records[0])
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def _parquet(records):
    parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO(), row_group_size=100)
    return file.getvalue()


FORMATS = {
    ".txt": lambda records: "\n\n".join(record["text"] for record in records).encode(),
    ".jsonl": lambda records: "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode(),
    ".json": lambda records: json.dumps(records, indent=1).encode(),
    ".csv": _csv,
    ".parquet": _parquet,
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress}


def save(path, texts, field="text"):
    """In the format that its name says."""
    suffix, packing, *_ = *path.suffixes, ""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(PACKERS[packing](FORMATS[suffix]([{"id": n, field: text} for n, text in enumerate(texts)])))
    return path


def read_corpus(places, field="text"):
    corpus = find_corpus(list(map(str, places)), field)
    found = documents(map(Piece, corpus.files), corpus.text_field, lambda _: None)
    return b"".join(BYTES.encode(found if places else default_documents()))


def split(places, context=4, encoding=BYTES):
    return split_corpus(find_corpus(list(map(str, places)), None), encoding, context)
