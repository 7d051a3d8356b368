"""A corpus as windows, divided into those that are trained on and those that are evaluated."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from steadystep.workloads.gpt.corpus.documents import default_documents, documents
from steadystep.workloads.gpt.corpus.files import DataFile, Format, is_compressed, os_errors_explained
from steadystep.workloads.gpt.corpus.finding import Corpus
from steadystep.workloads.gpt.corpus.packing import Encoding
from steadystep.workloads.gpt.corpus.pieces import Piece
from steadystep.workloads.gpt.corpus.report import Report, report
from steadystep.workloads.gpt.corpus.shards import ShardedWindows
from steadystep.workloads.gpt.corpus.spool import Spool, SpooledChats, SpooledWindows
from steadystep.workloads.gpt.options import InputError

MAX_SPOOLED_BYTES = 2**30  # a larger corpus is streamed, in another order
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_SAMPLES = 256
_USUAL_COMPRESSION = 4
_FILES_TRIED = 16


@dataclass(frozen=True)
class Split:
    """A window is `context` units and the one after them. None is a target on both sides of the split."""

    training: SpooledWindows | ShardedWindows | SpooledChats
    held_out: list[bytes]
    typecode: str  # of a unit
    digest: str  # of what is trained on
    report: Report


def split_corpus(corpus: Corpus, encoding: Encoding, context: int) -> Split:
    is_small = sum(map(_unpacked_size, corpus.files)) <= MAX_SPOOLED_BYTES
    with os_errors_explained():
        return (_spooled if is_small else _sharded)(corpus, encoding, context)


def try_some_files(corpus: Corpus) -> None:
    """A wrong field or format should not wait for a model's download, or for its shard's turn."""
    with os_errors_explained():
        for file in corpus.files[:: 1 + len(corpus.files) // _FILES_TRIED]:
            next(documents([Piece(file)], corpus.text_field, lambda _: None), None)


def held_out_count(samples: int) -> int:
    return min(max(1, int(samples * HELD_OUT_SHARE)), MAX_HELD_OUT_SAMPLES)


def _unpacked_size(file: DataFile) -> int:
    return file.size * (_USUAL_COMPRESSION if file.format is Format.PARQUET or is_compressed(file.path) else 1)


def _spooled(corpus: Corpus, encoding: Encoding, context: int) -> Split:
    without_text = Counter[DataFile]()
    found = documents(map(Piece, corpus.files), corpus.text_field, lambda piece: without_text.update([piece.file]))
    spool, width = Spool(encoding.encode(found if corpus.files else default_documents())), encoding.width
    length = spool.size // width
    samples = (length - 1) // context
    if samples < 2:
        raise InputError(
            f"the data has {length} {encoding.units} of text, and --context {context} needs at least {2 * context + 1}"
        )
    trained = samples - held_out_count(samples)
    every = SpooledWindows(spool, samples, context, width)
    return Split(
        SpooledWindows(spool, trained, context, width),
        [every[index] for index in range(trained, samples)],
        encoding.typecode,
        spool.digest((trained * context + 1) * width),
        report(corpus, without_text),
    )


def _sharded(corpus: Corpus, encoding: Encoding, context: int) -> Split:
    try_some_files(corpus)
    training = ShardedWindows(corpus, encoding, context)
    if not (held_out := training.hold_out(MAX_HELD_OUT_SAMPLES)):
        raise InputError(f"the data has too little text for two samples of --context {context}")
    # Of the text itself only the beginning counts. The library checks each shard that it reads on from.
    files = [(file.path.name, file.size) for file in corpus.files]
    digest = hashlib.sha256(ascii((corpus.text_field, files)).encode() + b"".join(held_out)).hexdigest()
    return Split(training, held_out, encoding.typecode, digest, report(corpus, Counter()))
