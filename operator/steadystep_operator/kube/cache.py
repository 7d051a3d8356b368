"""The operator's picture of the cluster. Watches, lists and the answers to its own writes all feed it."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

from steadystep_operator.allocation.snapshot import Node
from steadystep_operator.kube.jobs import StoredJob, read_job
from steadystep_operator.kube.pods import Pod, Worker, read_pod
from steadystep_operator.kube.resources import Json, read_node

log = logging.getLogger(__name__)

_TOMBSTONE_SECONDS = 600

View = TypeVar("View")


class Store(Mapping[str, View], Generic[View]):
    """Views of objects by UID. It never goes back to an older version, so a slow watch cannot undo a write."""

    def __init__(self, read: Callable[[Json], View]) -> None:
        self.listeners: list[Callable[[View | None, View | None], None]] = []  # called with the old and the new
        self._read = read
        self._views: dict[str, View] = {}
        self._versions: dict[str, int] = {}
        self._tombstones: dict[str, float] = {}

    def __getitem__(self, uid: str) -> View:
        return self._views[uid]

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def put(self, body: Json) -> None:
        metadata = body["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        if uid in self._tombstones or version <= self._versions.get(uid, -1):
            return
        self._versions[uid] = version
        try:
            view = self._read(body)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            log.error("Cannot read %s/%s: %.500r", metadata.get("namespace", ""), metadata["name"], str(error))
            return
        old, self._views[uid] = self._views.get(uid), view
        self._tell(old, view)

    def remove(self, uid: str) -> None:
        self._tombstones[uid] = time.monotonic()
        self._versions.pop(uid, None)
        self._tell(self._views.pop(uid, None), None)

    def prune(self, listed: set[str], version: int) -> None:
        """Drop what a full list, as of this version, did not have. A watch that was cut misses deletions."""
        for uid in [uid for uid, known in self._versions.items() if uid not in listed and known <= version]:
            self.remove(uid)
        oldest = time.monotonic() - _TOMBSTONE_SECONDS
        self._tombstones = {uid: moment for uid, moment in self._tombstones.items() if moment > oldest}

    def _tell(self, old: View | None, new: View | None) -> None:
        if old != new:
            for listener in self.listeners:
                listener(old, new)


class Cache:
    def __init__(self) -> None:
        self.jobs: Store[StoredJob] = Store(read_job)
        self.pods: Store[Pod] = Store(read_pod)
        self.nodes: Store[Node] = Store(read_node)
        self._workers: dict[str, dict[str, Worker]] = {}
        self._ready_nodes: Counter[str] = Counter()
        self.pods.listeners.append(self._index_worker)
        self.nodes.listeners.append(self._index_node)

    def workers(self, job_uid: str) -> list[Worker]:
        """Oldest first. A pod of another namespace is never a job's, whatever owner it names."""
        stored = self.jobs.get(job_uid)
        claimed = self._workers.get(job_uid, {}).values()
        own = [worker for worker in claimed if stored and self.pods[worker.uid].namespace == stored.ref.namespace]
        return sorted(own, key=lambda worker: worker.serial)

    def is_ready(self, node: str) -> bool:
        return node in self._ready_nodes

    def _index_worker(self, old: Pod | None, new: Pod | None) -> None:
        if old and old.worker:
            del self._workers[old.worker.job_uid][old.worker.uid]
            if not self._workers[old.worker.job_uid]:
                del self._workers[old.worker.job_uid]
        if new and new.worker:
            self._workers.setdefault(new.worker.job_uid, {})[new.worker.uid] = new.worker

    def _index_node(self, old: Node | None, new: Node | None) -> None:
        # Counted: a node that has registered again is here twice, until its old self is pruned.
        if old and old.ready:
            self._ready_nodes[old.name] -= 1
            if not self._ready_nodes[old.name]:
                del self._ready_nodes[old.name]
        if new and new.ready:
            self._ready_nodes[new.name] += 1
