"""Whether another job is using the folder that a job wants to write to."""

from collections.abc import Iterator

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.manifests.pod_template import output_key, output_place


class OutputLocks:
    """A folder is a job's from its first pod until the job is finished or deleted and its pods have ended.

    Statuses and pods are the lasting record. The holders in memory cover the time in which a job makes its first pod.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._holders: dict[str, str] = {}  # by job

    def acquire(self, job: TrainingJob, now: float) -> Problem | None:
        place, uid = _place(job.metadata.namespace, output_key(job)), job.metadata.uid
        if place is None or uid in self._holders:
            return None
        users = (user for user, used in self._places_in_use(job, now) if user != uid and used and _overlap(place, used))
        holder = None if self._cache.jobs[uid].internal.has_begun else next(users, None)
        if holder is None:
            self._holders[uid] = place
            return None
        other = self._cache.jobs.get(holder)
        user = f"the job {other.ref.name}" if other else "the pods of a deleted job"
        field = "uri" if job.spec.checkpoint.uri else "path"
        return Problem(Reason.OUTPUT_IN_USE, f"spec.checkpoint.{field}: {output_place(job)} is in use by {user}")

    def release(self, uid: str) -> None:
        self._holders.pop(uid, None)

    def _places_in_use(self, job: TrainingJob, now: float) -> Iterator[tuple[str, str | None]]:
        namespace = job.metadata.namespace
        yield from self._holders.items()
        for uid, stored in self._cache.jobs.items():
            if stored.ref.namespace == namespace and stored.internal.has_begun and stored.active:
                yield uid, _place(namespace, output_key(stored.active))
        for pod in self._cache.pods.values():
            # Past its deadline a pod has been killed, or its node is dead.
            worker = pod.worker if pod.namespace == namespace else None
            if worker and not worker.termination and (worker.deadline is None or worker.deadline > now):
                yield worker.job_uid, _place(pod.namespace, worker.output)


def _place(namespace: str, key: str | None) -> str | None:
    """With one slash at its end, so that only what is inside it starts with it."""
    return f"{namespace}/{key}/".removesuffix("/./").rstrip("/") + "/" if key else None


def _overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)
