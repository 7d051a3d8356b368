"""The right to publish into an output folder.

A writer prepares each file in a staging folder of its own and publishes it by renaming. A successor removes the staging
folders of all before it, so from that instant none of their renames can succeed, however late they wake up.
"""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from steadystep.training.base.errors import Fenced, Refusal

_WRITERS = ".writers"
_LOCKS: dict[Path, BinaryIO] = {}


class FencedWriter:
    """Publishes files atomically, until a later writer takes the folder over."""

    def __init__(self, folder: Path, job_id: str, generation: int, rank: int, *, spare: list["FencedWriter"]) -> None:
        """Fences every other writer but `spare`. Raises Fenced if a later one of the same job got there first."""
        self.folder = folder
        self.staging = folder / _WRITERS / f"{job_id}.{generation}.{rank}"
        self.staging.mkdir(parents=True, exist_ok=True)
        spared = {self.staging, *(writer.staging for writer in spare)}
        others = [path for path in self.staging.parent.iterdir() if path not in spared]
        for other in others:
            job, _, seniority = other.name.partition(".")
            if job == job_id and tuple(map(int, seniority.split("."))) > (generation, rank):
                self.release()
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
    def publishing(self, destination: Path) -> Iterator[Path]:
        """Yields a path to make a file or folder at. On success it appears at `destination`, whole and on disk."""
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

    def write_text(self, name: str, text: str) -> None:
        with self.publishing(self.folder / name) as draft, durable_file(draft) as file:
            file.write(text.encode())

    def remove(self, path: Path) -> None:
        """At once, and only until this writer is fenced."""
        doomed = self._new_path()
        try:
            path.rename(doomed)
        except FileNotFoundError:
            self.check()
        _delete(doomed)

    def release(self) -> None:
        _delete(self.staging)

    def _new_path(self) -> Path:
        return self.staging / uuid.uuid4().hex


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


def staging_folders(folder: Path, job_id: str) -> list[Path]:
    """Lists, and does not look a name up: a network file system may remember that a name was missing."""
    return list((folder / _WRITERS).glob(f"{job_id}.*"))


@contextlib.contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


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
