"""Which jobs a change in the cluster is news to."""

from collections.abc import Callable, Collection

from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.objects.jobs import StoredJob
from steadystep_operator.kube.objects.nodes import StoredNode
from steadystep_operator.kube.objects.pods import Pod
from steadystep_operator.kube.objects.workloads import Workload


class Triggers:
    def __init__(
        self, cache: Cache, wake: Callable[[str], None], active: Collection[str], clock: Callable[[], float]
    ) -> None:
        """`active` is kept up by the caller."""
        self._cache, self._wake, self._active, self._clock = cache, wake, active, clock
        self.changed_at = clock()  # in a way that could make the scheduler take a pod that it has refused
        self.refused: set[str] = set()  # the jobs to wake at the next such change
        cache.jobs.listeners.append(self._on_job)
        cache.pods.listeners.append(self._on_pod)
        cache.nodes.listeners.append(self._on_node)
        cache.workloads.listeners.append(self._on_workload)
        cache.priority_classes.listeners.append(self._wake_all)
        cache.device_classes.listeners.append(self._wake_all)
        for store in (cache.resource_slices, cache.device_classes):
            store.listeners.append(self._on_change)

    def _on_job(self, old: StoredJob | None, new: StoredJob | None) -> None:
        if stored := new or old:
            self._wake(stored.ref.uid)

    def _on_workload(self, old: Workload | None, new: Workload | None) -> None:
        if workload := new or old:
            self._wake(workload.job_uid)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in (old, new):
            if pod and pod.job_uid:
                self._wake(pod.job_uid)
        # The tries of jobs that are refused would set each other off.
        owner = self._cache.jobs.get(pod.job_uid or "") if (pod := new or old) else None
        if _as_neighbour(old) != _as_neighbour(new) and not (owner and owner.internal.refusals):
            self._on_change()

    def _on_node(self, old: StoredNode | None, new: StoredNode | None) -> None:
        """A pod with no agent, or none yet, has nobody to tell of its node's death, and none is told of a drain."""
        self._on_change()
        if old and (old.empty.ready, old.is_draining) != (bool(new and new.empty.ready), bool(new and new.is_draining)):
            for uid in self._active:
                if any(pod.node == old.empty.name for pod in self._cache.workers(uid)):
                    self._wake(uid)

    def _on_change(self, *_: object) -> None:
        self.changed_at = self._clock()
        while self.refused:
            self._wake(self.refused.pop())

    def _wake_all(self, *_: object) -> None:
        for uid in self._active:
            self._wake(uid)


def _as_neighbour(pod: Pod | None) -> object:
    is_there = pod and pod.usage and not pod.probe and (pod.worker is None or pod.worker.is_bound)
    return (pod.usage, pod.labels) if pod and is_there else None
