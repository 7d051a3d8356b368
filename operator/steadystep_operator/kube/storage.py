"""Whether a job may write where it wants to: its claim exists, and no other job is writing to the same folder."""

from dataclasses import dataclass

from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.blueprint import output_key, output_path
from steadystep_operator.kube.cache import Cache
from steadystep_operator.kube.problem import Problem
from steadystep_operator.kube.resources import Json


@dataclass(frozen=True)
class Claim:
    """A PersistentVolumeClaim, when last read."""

    name: str
    phase: str | None  # None: there is no such claim
    time: float

    @classmethod
    def read(cls, name: str, body: Json | None, now: float) -> "Claim":
        return cls(name, body.get("status", {}).get("phase", "Pending") if body else None, now)

    @property
    def bound(self) -> bool:
        return self.phase == "Bound"

    @property
    def obstacle(self) -> Problem | None:
        """A pending claim is none: it may be waiting for its first pod."""
        if self.phase is None:
            return Problem(
                "ClaimNotFound", f"spec.checkpoint.claimName: there is no claim {self.name} in this namespace"
            )
        if self.phase == "Lost":
            return Problem("ClaimNotBound", f"the claim {self.name} has lost its volume")
        return None


class OutputLocks:
    """Pods are the lasting record of who writes where. This covers the time in which a job is making them."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._holders: dict[tuple[str, str], str] = {}

    def acquire(self, job: TrainingJob, now: float) -> Problem | None:
        key, namespace, uid = output_key(job), job.metadata.namespace, job.metadata.uid
        if key is None:
            return None
        holder = self._holders.get((namespace, key)) or self._other_writer(job, key, now) or uid
        if holder == uid:
            self._holders[namespace, key] = uid
            return None
        other = self._cache.jobs.get(holder)
        user = f"the job {other.ref.name}" if other else "the pods of a deleted job"
        claim = job.spec.checkpoint.claim_name
        return Problem(
            "OutputInUse", f"spec.checkpoint.path: {output_path(job)} on the claim {claim} is in use by {user}"
        )

    def release(self, uid: str) -> None:
        self._holders = {place: holder for place, holder in self._holders.items() if holder != uid}

    def _other_writer(self, job: TrainingJob, key: str, now: float) -> str | None:
        for pod in self._cache.pods.values():
            worker = pod.worker
            if not worker or (pod.namespace, worker.output) != (job.metadata.namespace, key) or worker.ending:
                continue
            # Past its deadline a pod has been killed, or its node is dead.
            if worker.job_uid != job.metadata.uid and (worker.deadline is None or worker.deadline > now):
                return worker.job_uid
        return None
