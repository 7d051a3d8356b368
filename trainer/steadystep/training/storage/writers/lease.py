"""One process's hold on a run's index in an object store, until another's conditional write takes it away."""

import atexit
import contextlib
import threading
import time
import uuid
from typing import Any

from steadystep.contract.settings import SettingError
from steadystep.contract.timeouts import Timeouts
from steadystep.store import ObjectPath
from steadystep.store.client import Conflict
from steadystep.store.index import Index, StoredLog, check_conditional_writes, read_index, write_index
from steadystep.store.objects import Version
from steadystep.training.base.errors import Fenced, Refusal
from steadystep.training.storage.writers.object_log import ObjectLog

_RENEWALS = 4  # within the silence after which another job may take the folder
_EVICTED_JOBS = 20
_HELD: dict[ObjectPath, "Lease"] = {}


class Lease:
    """A thread renews it, and so takes the newest lines of the log to the store."""

    def __init__(self, folder: ObjectPath, job: str, seniority: tuple[int, int], timeouts: Timeouts) -> None:
        """Raises Fenced if a later writer of this job got there first, and Refusal if another job is writing."""
        if earlier := _HELD.pop(folder, None):
            earlier.release()  # as when a notebook's cell is run again
        self.folder, self._timeouts = folder, timeouts
        self.index, self._version = self._take(uuid.uuid4().hex, job, seniority)
        self.log = ObjectLog(folder, self.index.writer, self.index.log) if self.index.log else None
        self._committing = threading.Lock()
        self._is_lost = False
        self.failure: str | None = None  # of the newest commit
        self._wake, self._is_released = threading.Event(), False
        self._thread = threading.Thread(target=self._renew, name="steadystep-lease", daemon=True)
        self._thread.start()
        _HELD[folder] = self
        atexit.register(self.release)

    def check(self) -> None:
        """By what the last commit found, with no request."""
        if self._is_lost:
            raise Fenced(f"Another run has taken over {self.folder}.")
        if failure := self.failure:
            raise ConnectionError(failure)

    def hurry(self) -> None:
        self._wake.set()

    def commit(self, **changes: Any) -> None:
        """Replace the index, with these changes and the log as it stands. Raises Fenced or OSError."""
        with self._committing:
            try:
                while not self._is_lost and not self._try_commit(changes):
                    pass
                self.failure = None
            except OSError as error:
                self.failure = str(error)
                raise
            self.check()

    def release(self) -> None:
        """The next job need not wait to see whether this one is alive."""
        atexit.unregister(self.release)
        if not self._is_released:
            self._is_released = True
            self._wake.set()
            self._thread.join()
            if not self.failure:
                with contextlib.suppress(Fenced, OSError):
                    self.commit(active=False)

    def _try_commit(self, changes: dict[str, Any]) -> bool:
        stored = self.log.upload() if self.log else None
        index = Index.model_validate(dict(self.index) | changes | {"log": stored, "serial": self.index.serial + 1})
        try:
            self.index, self._version = index, write_index(self.folder, index, self._version)
        except Conflict:
            # Perhaps with a request of its own, whose answer was lost.
            found, self._version = read_index(self.folder)
            self._is_lost = found is not None and found.writer != index.writer
            if found is None and self.log:  # the folder was removed, and the log's blocks with it
                self.log = ObjectLog(self.folder, uuid.uuid4().hex, StoredLog())
            self.index = Index.model_validate(dict(self.index) | {"serial": (found or index).serial})
            return False
        return True

    def _renew(self) -> None:
        while not self._is_lost:
            self._wake.wait(self._timeouts.silence / _RENEWALS)
            self._wake.clear()
            if self._is_released:
                return
            with contextlib.suppress(Fenced, OSError, SettingError):
                self.commit()

    def _take(self, writer: str, job: str, seniority: tuple[int, int]) -> tuple[Index, Version]:
        while True:
            found, version = read_index(self.folder)
            if found and found.writer == writer:  # the answer to its request was lost
                return found, version
            if found and (job in found.evicted_jobs):
                raise Refusal(f"Another run has taken over {self.folder} while this one was silent.")
            if found and found.job == job and found.seniority > seniority:
                raise Fenced(f"{self.folder} has been taken over by a later generation")
            fields = dict(found or {}) | {"writer": writer, "job": job, "seniority": seniority, "active": True}
            if found is None or found.job != job:
                check_conditional_writes(self.folder, "spec.checkpoint.uri")
                if found and found.active:
                    if not self._stays_silent(version):
                        continue
                    fields["evicted_jobs"] = (*found.evicted_jobs, found.job)[-_EVICTED_JOBS:]
            index = Index.model_validate(fields)
            with contextlib.suppress(Conflict):
                return index, write_index(self.folder, index, version)

    def _stays_silent(self, version: Version) -> bool:
        """By this machine's clock alone. False if the other job has let go meanwhile."""
        deadline = time.monotonic() + self._timeouts.silence
        while time.monotonic() < deadline:
            time.sleep(self._timeouts.heartbeat / 2)
            found, newest = read_index(self.folder)
            if newest != version:
                if found and found.active:
                    raise Refusal(f"Another run is writing to {self.folder}. Wait for it, or use another folder.")
                return False
        return True
