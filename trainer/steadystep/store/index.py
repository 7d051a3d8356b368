"""The one object of a run that says who may write, what the step log is, and which checkpoints do not count.

A store can neither rename nor append, but it can replace an object on the condition that nobody else has. So whatever
must not come from a writer that was cut off takes effect by a change of this index.
"""

import contextlib
import errno
import uuid
from typing import Literal

from pydantic import ValidationError

from steadystep.contract.model import JsonModel
from steadystep.contract.output import WRITERS
from steadystep.contract.settings import SettingError
from steadystep.store.client import Conflict
from steadystep.store.objects import ObjectPath, Version

INDEX = f"{WRITERS}/index.json"
BLOCK_BYTES = 2**17

_BLOCKS = ".steps"


class Blocks(JsonModel):
    """Consecutive objects of BLOCK_BYTES each. None is ever written twice."""

    writer: str
    first: int
    count: int


class StoredLog(JsonModel):
    blocks: tuple[Blocks, ...] = ()
    tail: str = ""  # what follows them, a character for each byte


class Index(JsonModel):
    version: Literal[1] = 1
    serial: int = 0  # makes each version's bytes new, since a store may know a version by their hash
    writer: str  # new each time that a process takes the folder over
    job: str
    seniority: tuple[int, int]  # the writer's generation and rank
    active: bool = True  # while so, the writer replaces the index every few seconds
    evicted_jobs: tuple[str, ...] = ()  # had fallen silent, and may wake up
    log: StoredLog | None = None  # None: it is steps.jsonl, as in a folder that was copied to the store
    hidden: tuple[str, ...] = ()  # checkpoints being written, given up or removed
    unusable: tuple[str, ...] = ()  # checkpoints that are kept, but not resumed from


def read_index(folder: ObjectPath) -> tuple[Index | None, Version]:
    try:
        text, version = (folder / INDEX).read_with_version()
    except FileNotFoundError:
        return None, {}
    try:
        return Index.model_validate_json(text), version
    except ValidationError:
        problem = "is damaged, or has a later format than this release of steadystep reads"
        raise SettingError(str(folder / INDEX), problem) from None


def write_index(folder: ObjectPath, index: Index, over: Version) -> Version:
    return (folder / INDEX).write_bytes(index.model_dump_json().encode(), over=over)


def block_path(folder: ObjectPath, writer: str, number: int) -> ObjectPath:
    return folder / _BLOCKS / f"{writer}-{number:08d}"


def read_log(folder: ObjectPath, blocks: tuple[Blocks, ...], tail: bytes | bytearray, start: int, end: int) -> bytes:
    pieces, offset = [], 0
    for run in blocks:
        for place in range(max(0, (start - offset) // BLOCK_BYTES), min(run.count, -((offset - end) // BLOCK_BYTES))):
            at = offset + place * BLOCK_BYTES
            data = block_path(folder, run.writer, run.first + place).read_bytes()
            pieces.append(data[max(0, start - at) : end - at])
        offset += run.count * BLOCK_BYTES
    return b"".join([*pieces, tail[max(0, start - offset) : max(0, end - offset)]])


def size_of(blocks: tuple[Blocks, ...]) -> int:
    return BLOCK_BYTES * sum(run.count for run in blocks)


def check_conditional_writes(folder: ObjectPath, field: str) -> None:
    """Tries them, since some stores take the condition and ignore it. Raises SettingError, which names `field`."""
    probe = folder / WRITERS / f"probe-{uuid.uuid4().hex}"
    first = probe.write_bytes(b"1")
    try:
        outcomes = [_takes(probe, b"2", first), _takes(probe, b"3", first), _takes(probe, b"4", {})]
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        outcomes = []
    finally:
        probe.unlink()
    if outcomes != [True, False, False]:
        problem = f"the store of {folder} lacks conditional writes, which keep a lost worker from spoiling the run"
        raise SettingError(field, f"{problem}. Upgrade it, or use a volume")


def _takes(probe: ObjectPath, data: bytes, over: Version) -> bool:
    with contextlib.suppress(Conflict):
        probe.write_bytes(data, over=over)
    return probe.read_bytes() == data
