"""Publishes into an object store, under a lease. docs/architecture.md says why a late request does no harm."""

import contextlib
import io
import shutil
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from steadystep.contract.output import CHECKPOINTS, COMPLETED, WRITERS
from steadystep.contract.steplog import STEP_LOG
from steadystep.contract.timeouts import Timeouts
from steadystep.store import Location, ObjectPath, open_step_log
from steadystep.store.folders import checkpoint_step
from steadystep.store.index import BLOCK_BYTES, StoredLog
from steadystep.store.streams import RangeReader
from steadystep.training.base.errors import Fenced
from steadystep.training.storage.writers.fencing import LogFile, Writer
from steadystep.training.storage.writers.lease import Lease
from steadystep.training.storage.writers.object_log import ObjectLog

_HIDDEN_NAMES = 100  # kept after their files have gone, against late requests
_HURRY_BYTES = 2**14  # of lines that wait, which must stay fewer than a joiner is sent


class ObjectWriter(Writer):
    folder: ObjectPath

    def __init__(
        self, folder: ObjectPath, job_id: str, seniority: tuple[int, int], timeouts: Timeouts, before: Writer | None
    ) -> None:
        """`before` is this process's last writer, whose lease is kept unless another has written since."""
        self.folder, lease = folder, before._lease if isinstance(before, ObjectWriter) else None
        try:
            if lease:
                lease.check()
                lease.commit(seniority=seniority)
        except Fenced:
            lease = None
        self._lease: Lease = lease or Lease(folder, job_id, seniority, timeouts)
        self.staging = folder / WRITERS / self._lease.index.writer

    def check(self) -> None:
        self._lease.check()

    @property
    def is_cut_off(self) -> bool:
        return self._lease.failure is not None

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator[BinaryIO]:
        with (self.folder / name).create(self._lease.commit) as file:
            yield file

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Location]:
        lease, step = self._lease, checkpoint_step(name)
        present = {file.parent.name for file in (self.folder / CHECKPOINTS).objects()}
        replaced = [other for other in present if checkpoint_step(other) == step and other not in lease.index.unusable]
        if name in {*present, *lease.index.hidden, *lease.index.unusable}:
            name = f"{name}.{uuid.uuid4().hex[:8]}"
        kept = [one for one in lease.index.hidden if one in present or one in lease.index.hidden[-_HIDDEN_NAMES:]]
        lease.commit(hidden=(*kept, name))
        yield self.folder / CHECKPOINTS / name
        lease.commit(hidden=tuple(dict.fromkeys((*kept, *replaced))))
        self._delete_leftovers()

    def remove(self, path: Location) -> None:
        assert isinstance(path, ObjectPath)
        if path.parent == self.folder / CHECKPOINTS:
            self._lease.commit(hidden=(*self._lease.index.hidden, path.name))
            for file in path.objects():
                file.unlink()
        elif path.exists():
            self._lease.commit()
            path.unlink()

    def set_aside(self, checkpoint: Location) -> Location:
        self._lease.commit(unusable=(*self._lease.index.unusable, checkpoint.name))
        return checkpoint

    def open_log(self) -> LogFile:
        if self._lease.log is None:
            log = ObjectLog(self.folder, self._lease.index.writer, StoredLog())
            with contextlib.suppress(FileNotFoundError), (self.folder / STEP_LOG).open("rb") as copied:
                while block := copied.read(BLOCK_BYTES):
                    log.append(block)
                    log.upload()
            self._lease.log = log
            self._lease.commit()
        if (self.folder / STEP_LOG).exists() and not (self.folder / COMPLETED).exists():
            self.remove(self.folder / STEP_LOG)  # it is about to be out of date
        return _LeasedLog(self._lease, self._lease.log)

    def publish_log(self) -> None:
        self._lease.commit()
        with open_step_log(self.folder) as log, self.creating(STEP_LOG) as copy:
            shutil.copyfileobj(log, copy, BLOCK_BYTES)

    def close(self) -> None:
        self._lease.release()

    def _delete_leftovers(self) -> None:
        """Checkpoints that were given up or replaced, and what earlier writers had staged."""
        for file in (self.folder / CHECKPOINTS).objects():
            if file.parent.name in self._lease.index.hidden:
                file.unlink()
        staged = [file for file in (self.folder / WRITERS).objects() if file.parent.parent.name == WRITERS]
        if stale := [file for file in staged if file.parent != self.staging]:
            self._lease.commit()  # or one might be a successor's
            for file in stale:
                file.unlink()


class _LeasedLog(LogFile):
    def __init__(self, lease: Lease, log: ObjectLog) -> None:
        self._lease, self._log, self._waiting = lease, log, 0
        self.reader = io.BufferedReader(RangeReader(log.size, log.read, BLOCK_BYTES))

    def size(self) -> int:
        return self._log.size()

    def is_in_place(self) -> bool:
        return self._lease.log is self._log

    def append(self, data: bytes) -> None:
        self._log.append(data)
        self._waiting += len(data)
        if self._waiting >= _HURRY_BYTES:
            self._waiting = 0
            self._lease.hurry()

    def truncate(self, size: int) -> None:
        self._log.truncate(size)

    def sync(self) -> None:
        self._lease.commit()
