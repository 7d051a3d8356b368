"""The operator's picture of the cluster. Watches, lists and the answers to its own writes all feed it."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from steadystep_operator.api.model import Json
from steadystep_operator.kube.objects.devices import read_device_class, read_resource_claim, read_slice
from steadystep_operator.kube.objects.jobs import JobRef, StoredJob, read_job
from steadystep_operator.kube.objects.nodes import StoredNode, read_node
from steadystep_operator.kube.objects.pods import Placeholder, Pod, Probe, WorkerPod, read_pod
from steadystep_operator.kube.objects.priorities import PriorityClass, read_priority_class
from steadystep_operator.kube.objects.quotas import Quota, read_quota
from steadystep_operator.kube.objects.workloads import Workload, read_workload

log = logging.getLogger(__name__)

_TOMBSTONE_SECONDS = 600

View = TypeVar("View")
Listener = Callable[[View | None, View | None], None]  # is given the old and the new


class Store(dict[str, View]):
    """Views of objects by UID. `put` never goes back to an older version, so a slow watch cannot undo a write."""

    def __init__(self, read: Callable[[Json], View | None], *indexes: Listener[View]) -> None:
        """`read` returns None for an object that is of no interest."""
        self.is_served = False  # for an API that a cluster need not have
        self.listeners: list[Listener[View]] = []
        self._read, self._indexes = read, indexes
        self._versions: dict[str, int] = {}
        self._tombstones: dict[str, float] = {}

    def is_news(self, uid: str, version: int) -> bool:
        return uid not in self._tombstones and version > self._versions.get(uid, -1)

    def put(self, body: Json) -> None:
        metadata = body["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        if not self.is_news(uid, version):
            return
        self._versions[uid] = version
        try:
            view = self._read(body)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            log.error("Cannot read %s/%s: %.500r", metadata.get("namespace", ""), metadata["name"], str(error))
            return
        old = self.pop(uid, None) if view is None else self.get(uid)
        if view is not None:
            self[uid] = view
        self._tell(old, view)

    def remove(self, uid: str) -> None:
        self._tombstones[uid] = time.monotonic()
        self._versions.pop(uid, None)
        self._tell(self.pop(uid, None), None)

    def prune(self, listed: set[str], version: int) -> None:
        """Drop what a full list, as of this version, did not have. A watch that was cut misses deletions."""
        for uid in [uid for uid, known in self._versions.items() if uid not in listed and known <= version]:
            self.remove(uid)
        oldest = time.monotonic() - _TOMBSTONE_SECONDS
        self._tombstones = {uid: moment for uid, moment in self._tombstones.items() if moment > oldest}

    def _tell(self, old: View | None, new: View | None) -> None:
        if old != new:
            for listener in (*self._indexes, *self.listeners):
                listener(old, new)


class Cache:
    def __init__(self) -> None:
        self.jobs: Store[StoredJob] = Store(read_job)
        self.pods: Store[Pod] = Store(read_pod, self._index_pod)
        self.nodes: Store[StoredNode] = Store(read_node, self._index_node)
        self.quotas: Store[Quota] = Store(read_quota)
        self.priority_classes: Store[PriorityClass] = Store(read_priority_class)
        self.resource_slices = Store(read_slice)
        self.device_classes = Store(read_device_class)
        self.resource_claims = Store(read_resource_claim)
        self.workloads: Store[Workload] = Store(read_workload, self._index_workload)
        self.on_new_api: Callable[[], None] = lambda: None  # call when one answers that was not served before
        self.terminating: dict[str, Pod] = {}  # by UID
        self._owned: dict[str, dict[str, Pod]] = {}  # by the UIDs of the job and the pod
        self._repelling = Counter[str]()  # pods, by the namespace that they may repel
        self._workloads: dict[str, dict[str, Workload]] = {}  # by the UIDs of the job and the workload
        self._named: dict[str, dict[str, StoredNode]] = {}  # by name and UID

    def drop_listeners(self) -> None:
        """They are the leader's, and the cache outlives a leadership."""
        for store in vars(self).values():
            if isinstance(store, Store):
                store.listeners.clear()

    def workers(self, job_uid: str) -> list[WorkerPod]:
        """Oldest first."""
        return sorted((pod.worker for pod in self._pods_of(job_uid) if pod.worker), key=lambda worker: worker.serial)

    def placeholders(self, job_uid: str) -> list[Placeholder]:
        return [pod.placeholder for pod in self._pods_of(job_uid) if pod.placeholder]

    def probes(self, job_uid: str) -> list[Probe]:
        return [pod.probe for pod in self._pods_of(job_uid) if pod.probe]

    def deaf_pods(self, job_uid: str) -> list[Pod]:
        """Those that may have missed their SIGTERM, even if their job is gone."""
        return [pod for pod in self._owned.get(job_uid, {}).values() if pod.worker and pod.worker.may_miss_signal]

    def may_be_repelled(self, namespace: str) -> bool:
        return bool(self._repelling[namespace] or self._repelling[""])

    def workloads_of(self, job: JobRef) -> list[Workload]:
        return [one for one in self._workloads.get(job.uid, {}).values() if one.namespace == job.namespace]

    def node(self, name: str) -> StoredNode | None:
        # A node that has registered again is here twice, until its old self is pruned.
        return next(reversed(self._named[name].values())) if name in self._named else None

    def named_nodes(self) -> Iterator[StoredNode]:
        """One for each name."""
        return filter(None, map(self.node, self._named))

    def _pods_of(self, job_uid: str) -> list[Pod]:
        """A pod of another namespace is never a job's, whatever owner it names."""
        stored = self.jobs.get(job_uid)
        return [
            pod for pod in self._owned.get(job_uid, {}).values() if stored and pod.namespace == stored.ref.namespace
        ]

    def _index_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod, sign in ((old, -1), (new, 1)):
            if pod and pod.repels is not None:
                self._repelling[pod.repels] += sign
        if old:
            self.terminating.pop(old.uid, None)
        if old and old.job_uid:
            del self._owned[old.job_uid][old.uid]
            if not self._owned[old.job_uid]:
                del self._owned[old.job_uid]
        if new and new.deadline:
            self.terminating[new.uid] = new
        if new and new.job_uid:
            self._owned.setdefault(new.job_uid, {})[new.uid] = new

    def _index_workload(self, old: Workload | None, new: Workload | None) -> None:
        if old:
            del self._workloads[old.job_uid][old.uid]
            if not self._workloads[old.job_uid]:
                del self._workloads[old.job_uid]
        if new:
            self._workloads.setdefault(new.job_uid, {})[new.uid] = new

    def _index_node(self, old: StoredNode | None, new: StoredNode | None) -> None:
        if new:
            self._named.setdefault(new.empty.name, {})[new.uid] = new
        elif old:
            del self._named[old.empty.name][old.uid]
            if not self._named[old.empty.name]:
                del self._named[old.empty.name]
