"""What differs between the two kinds of output folder, for those who read one or complete it."""

import errno
import functools
import io
import re
from pathlib import Path
from typing import BinaryIO

from steadystep.contract.output import CHECKPOINTS, UNFINISHED, WRITERS
from steadystep.contract.steplog import STEP_LOG
from steadystep.store.index import BLOCK_BYTES, read_index, read_log, size_of
from steadystep.store.locations import Location, locate
from steadystep.store.objects import ObjectPath
from steadystep.store.streams import RangeReader

_CHECKPOINT_NAME = re.compile(r"step-(\d+)(\.[0-9a-f]{8})?")  # in a store, a name is never used twice


def checkpoint_step(name: str) -> int | None:
    return int(found[1]) if (found := _CHECKPOINT_NAME.fullmatch(name)) else None


def list_checkpoints(folder: Location, *, unfinished: bool = False) -> dict[int, Location]:
    """By step, newest first: those that a run can go on from, or else the others."""
    marked: dict[Location, bool]
    if isinstance(folder, Path):
        marked = {path: (path / UNFINISHED).exists() for path in (folder / CHECKPOINTS).glob("step-*")}
    else:
        files = set((folder / CHECKPOINTS).objects())
        index, _ = read_index(folder)  # second, since a checkpoint is hidden before its first file is written
        passed_over = {*index.hidden, *index.unusable} if index else set()
        paths = {file.parent for file in files if file.parent.parent == folder / CHECKPOINTS}
        marked = {path: path / UNFINISHED in files for path in sorted(paths) if path.name not in passed_over}
    steps = {checkpoint_step(path.name): path for path, mark in marked.items() if mark == unfinished}
    return {step: steps[step] for step in sorted((step for step in steps if step is not None), reverse=True)}


def open_step_log(folder: Location) -> BinaryIO:
    """In a store, as it is at this moment."""
    if isinstance(folder, ObjectPath) and (index := read_index(folder)[0]) and index.log:
        blocks, tail = index.log.blocks, index.log.tail.encode("latin-1")
        size, read = size_of(blocks) + len(tail), functools.partial(read_log, folder, blocks, tail)
        return io.BufferedReader(RangeReader(lambda: size, read, BLOCK_BYTES), BLOCK_BYTES)
    return (folder / STEP_LOG).open("rb")


def rename(source: str, destination: str) -> None:
    """A small file, into or out of a writer's staging folder. Raises OSError if that writer has been fenced."""
    old, new = locate(source), locate(destination)
    if not (isinstance(old, ObjectPath) and isinstance(new, ObjectPath)):
        Path(source).replace(destination)
        return
    staging = next(path.parent for path in (old, new) if path.parent.parent.name == WRITERS)
    data, over = old.read_bytes(), new.version()
    index, _ = read_index(staging.parent.parent)
    if not (index and index.writer == staging.name):
        raise OSError(errno.ESTALE, "another writer has taken the folder over", str(staging.parent.parent))
    new.write_bytes(data, over=over)
    old.unlink()
