"""Packs the chosen files, so that the same ones give the same bytes whenever and by whomever they were written."""

import gzip
import hashlib
import io
import os
import posixpath
import tarfile
from dataclasses import dataclass

from steadystep_operator.cli.submission.folder import Selection, size_text, too_large

MAX_PACKED_BYTES = 4 * 2**20  # it is kept in etcd, which the whole cluster shares


@dataclass(frozen=True)
class Archive:
    packed: bytes
    digest: str  # SHA-256 before compression, whose bytes depend on the machine's zlib


def pack(selection: Selection) -> Archive:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for name, file in sorted((_portable(name), file) for name, file in selection.files.items()):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(file.content), 0o755 if file.is_executable else 0o644
            tar.addfile(entry, io.BytesIO(file.content))
        for name, target in sorted((_portable(name), _portable(to)) for name, to in selection.links.items()):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, posixpath.relpath(f"/{target}", posixpath.dirname(f"/{name}"))
            tar.addfile(entry)
    packed = gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)
    if len(packed) > MAX_PACKED_BYTES:
        sizes = {name: len(file.content) for name, file in selection.files.items()}
        raise too_large(
            f"is {size_text(len(packed))} compressed, and the limit is {size_text(MAX_PACKED_BYTES)}", sizes
        )
    return Archive(packed, hashlib.sha256(buffer.getvalue()).hexdigest())


def _portable(name: str) -> str:
    """The same in every locale."""
    return os.fsencode(name).decode("utf-8", "surrogateescape")
