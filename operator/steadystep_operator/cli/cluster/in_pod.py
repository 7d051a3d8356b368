"""Serves a folder on standard input and output. The command line sends this file's text to a pod's Python.

That may be of any image, so this needs only the standard library of Python 3.8. Each request is a line of JSON, and so
is each answer; one with `bytes` is followed by so many. Both ends are always of one release, so there is no version.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from pathlib import Path

_PIECE_BYTES = 2**20


def _answer(data: bytes = b"", **fields: object) -> None:
    sys.stdout.buffer.write(json.dumps({**fields, "bytes": len(data)}).encode() + b"\n" + data)
    sys.stdout.buffer.flush()


def _list(root: Path, folder: Path) -> None:
    def unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for parent, folders, files in os.walk(folder, onerror=unless_gone):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            if path.is_file() and not path.is_symlink():
                _answer(name=str(path.relative_to(root)))
    _answer(done=True)


def _read(path: Path, start: int, size: int | None) -> None:
    """The checksum covers what is before `start` too, so a file that has changed between two sessions is noticed."""
    digest, at = hashlib.sha256(), 0
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size if size is None else size
        _answer(size=size)
        while piece := file.read(min(_PIECE_BYTES, size - at)):
            digest.update(piece)
            _answer(piece[max(0, start - at) :])
            at += len(piece)
    _answer(done=True, sha256=digest.hexdigest())


def _serve(root: Path) -> None:
    for request in map(json.loads, sys.stdin):
        try:
            if "list" in request:
                _list(root, root / request["list"])
            else:
                _read(root / request["read"], request["start"], request["size"])
        except OSError as error:
            _answer(done=True, errno=error.errno, error=error.strerror)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
