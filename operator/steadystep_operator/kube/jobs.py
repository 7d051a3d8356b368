"""What the operator keeps of a TrainingJob, and what it remembers in the job's status."""

from dataclasses import dataclass

from pydantic import Field, ValidationError

from steadystep.contract.model import JsonModel
from steadystep_operator.api.problems import describe
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.failures import Failures
from steadystep_operator.coordination.roster import Roster
from steadystep_operator.kube.blueprint import Blueprint
from steadystep_operator.kube.pods import unix_time
from steadystep_operator.kube.problem import Problem
from steadystep_operator.kube.resources import Json


class Setback(JsonModel):
    """Why a job keeps off a node for a while."""

    reason: str
    message: str
    until: float


class Memory(JsonModel):
    """status.internal. With the pods, it is all that a restarted operator needs."""

    roster: Roster = Roster()
    failures: Failures = Failures()
    blueprint: Blueprint | None = None
    revision: int = 0  # of the blueprint
    next_serial: int = 0
    ended: tuple[str, ...] = ()  # pods whose ending has been accounted for
    setbacks: dict[str, Setback] = Field(default_factory=dict)  # by node
    last_resize: int = 0  # the generation of the newest one in status
    notices: dict[str, int] = Field(default_factory=dict)  # by pod, the newest that became an event

    def saved(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)


@dataclass(frozen=True)
class JobRef:
    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class StoredJob:
    ref: JobRef
    resource_version: str
    generation: int
    created: float
    deleting: bool
    job: TrainingJob | Problem
    status: JobStatus
    memory: Memory

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


def read_job(body: Json) -> StoredJob:
    metadata = body["metadata"]
    job: TrainingJob | Problem
    try:
        job = TrainingJob.model_validate({**body, "status": {}})
    except ValidationError as error:
        job = Problem("InvalidSpec", "; ".join(describe(error)))
    status = JobStatus.model_validate(body.get("status", {}))
    return StoredJob(
        ref=JobRef(metadata["namespace"], metadata["name"], metadata["uid"]),
        resource_version=metadata["resourceVersion"],
        generation=metadata["generation"],
        created=unix_time(metadata["creationTimestamp"]) or 0,
        deleting="deletionTimestamp" in metadata,
        job=job,
        status=status,
        memory=Memory.model_validate(status.internal or {}),
    )
