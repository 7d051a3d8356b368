"""Publishes into a folder of a file system.

A writer prepares each file in a staging folder of its own and publishes it by renaming. A successor removes the staging
folders of all before it, so from that instant none of their renames can succeed, however late they wake up.
"""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from steadystep.contract.output import CHECKPOINTS, WRITERS
from steadystep.contract.steplog import STEP_LOG
from steadystep.store import Location, create_file
from steadystep.training.base.errors import Fenced, Refusal
from steadystep.training.storage.writers.fencing import LogFile, Writer

_LOCKS: dict[Path, BinaryIO] = {}


class FolderWriter(Writer):
    folder: Path
    staging: Path

    def __init__(self, folder: Path, job_id: str, generation: int, rank: int, *, spare: Sequence[Writer]) -> None:
        """Fences every other writer but `spare`. Raises Fenced if a later one of the same job got there first."""
        self.folder = folder
        self.staging = folder / WRITERS / f"{job_id}.{generation}.{rank}"
        self.staging.mkdir(parents=True, exist_ok=True)
        spared = {self.staging, *(writer.staging for writer in spare)}
        others = [path for path in self.staging.parent.iterdir() if path not in spared]
        for other in others:
            job, _, seniority = other.name.partition(".")
            if job == job_id and tuple(map(int, seniority.split("."))) > (generation, rank):
                _delete(self.staging)
                raise Fenced(f"{folder} has been taken over by a later generation")
        for other in others:
            self.remove(other)

    def check(self) -> None:
        if self.staging.is_dir():
            return
        if any(self.staging.parent.glob("*")):
            raise Fenced(f"Another run has taken over {self.folder}.")
        self.staging.mkdir(parents=True, exist_ok=True)  # nobody has: the folder itself was removed

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator[BinaryIO]:
        with self._staged(self.folder / name) as draft, create_file(draft) as file:
            yield file

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        with self._staged(destination := self.folder / CHECKPOINTS / name) as draft:
            draft.mkdir()
            yield draft
            self.remove(destination)

    @contextlib.contextmanager
    def _staged(self, destination: Path) -> Iterator[Path]:
        draft = self._new_path()
        try:
            yield draft
            destination.parent.mkdir(exist_ok=True)
            draft.replace(destination)
            _sync_folder(destination.parent)
        except BaseException:
            _delete(draft)
            self.check()
            raise

    def remove(self, path: Location) -> None:
        assert isinstance(path, Path)
        doomed = self._new_path()
        try:
            path.rename(doomed)
        except FileNotFoundError:
            self.check()
        _delete(doomed)

    def set_aside(self, checkpoint: Location) -> Path:
        assert isinstance(checkpoint, Path)
        self.check()
        return checkpoint.rename(checkpoint.with_name(f"unusable-{checkpoint.name}-{time.time_ns()}"))

    def open_log(self) -> LogFile:
        return _LogInPlace(self.folder / STEP_LOG)

    def publish_log(self) -> None:
        pass  # it is written in place

    def close(self) -> None:
        pass  # the staging folder stays: it is what fences earlier generations

    def _new_path(self) -> Path:
        return self.staging / uuid.uuid4().hex


class _LogInPlace(LogFile):
    def __init__(self, path: Path) -> None:
        self._path, self.reader = path, path.open("a+b", buffering=0)

    def size(self) -> int:
        return os.fstat(self.reader.fileno()).st_size

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self.reader.fileno()))
        except FileNotFoundError:
            return False

    def append(self, data: bytes) -> None:
        while data:
            data = data[self.reader.write(data) :]

    def truncate(self, size: int) -> None:
        self.reader.truncate(size)

    def sync(self) -> None:
        os.fsync(self.reader.fileno())


def lock_folder(folder: Path) -> BinaryIO:
    """Outside a job, where no coordinator says which of two runs is the later. Closing the file unlocks it."""
    folder.mkdir(parents=True, exist_ok=True)
    if earlier := _LOCKS.get(folder):
        earlier.close()  # of a Run in this process, as when a notebook's cell is run again
    _LOCKS[folder] = lock = (folder / ".lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise Refusal(f"Another run is writing to {folder}. Wait for it, or use another folder.") from None
    except OSError:
        pass  # some network file systems have no locks; fencing still keeps the two apart
    return lock


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
