"""What the operator keeps of a TrainingJob, and what it remembers in the job's status."""

from dataclasses import dataclass

import pydantic
from pydantic import Field, ValidationError

from steadystep.contract.messages import Cause
from steadystep.contract.model import JsonModel
from steadystep.contract.settings import CheckpointPolicy
from steadystep_operator.api.model import Json, StatusRecord, unix_time
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.api.validation_errors import describe
from steadystep_operator.coordination.failures import Failures
from steadystep_operator.coordination.roster import Roster

INTERNAL_VERSION = 1
_EXPLAINING_FIELDS = ("reason", "message", "observedGeneration")


class ResolvedTemplate(JsonModel):
    """What a job's pods have in common. It is stored, so that a joiner is like its peers whatever has been edited."""

    metadata: Json
    spec: Json
    trainer: int  # the container's index
    checkpoint: CheckpointPolicy
    balance: bool = True
    product_limits: dict[str, int] = Field(default_factory=dict)  # micro-batch sizes, in place of the job's
    within: str | None = None
    derived_env: tuple[tuple[str, str], ...] = ()
    step_timeout_seconds: int | None = None
    gpu_resource: str | None = None  # if the job has chosen one
    devices: dict[str, int] = Field(default_factory=dict)  # that its resource claims ask for, by class


class Setback(JsonModel):
    """Why a job keeps off a node for a while."""

    reason: str
    message: str
    until: float


class Refusals(JsonModel):
    """What the scheduler has turned down lately."""

    caps: dict[str, int]  # by node: it takes no more pods than these. Empty while the job tries again
    message: str  # the newest refusal, in its own words
    time: float
    tries: int
    job_generation: int


class Proof(JsonModel):
    """Where the scheduler has bound a job's probes."""

    pods: dict[str, int]  # by node, with the job's own
    until: float


class TurnedAway(JsonModel):
    """The last joiner that differed from the workers that train."""

    message: str
    size: int  # that the job keeps to, until it tries again
    job_generation: int  # the metadata.generation that this holds for
    tries: int
    retry_at: float
    nodes: tuple[str, ...]  # of this joiner and of earlier ones


class Pace(JsonModel):
    """Since when a job whose pods are up has stood at a step."""

    step: int
    since: float
    slowest_step_seconds: float = 0


class Recreation(JsonModel):
    """Under Recreate, the pods that ran last, while they are being replaced."""

    cause: Cause
    replicas: int
    since: float


class LastOutput(JsonModel):
    """The last lines of a pod that has ended."""

    pod: str
    time: float
    text: str


@pydantic.dataclasses.dataclass(frozen=True)
class InternalStatus(StatusRecord):
    """status.internal. With the pods, it is all that a restarted operator needs.

    A field with a default can be added freely. Any other change needs a new version, and a way to read the old ones.
    """

    version: int = Field(default=INTERNAL_VERSION, le=INTERNAL_VERSION)
    roster: Roster = Field(default_factory=Roster)
    failures: Failures = Field(default_factory=Failures)
    template: ResolvedTemplate | None = Field(
        default=None, validation_alias="blueprint", serialization_alias="blueprint"
    )
    revision: int = 0  # of the template
    duration_revision: int = 0  # the first whose pods have the job's present duration
    in_force: dict[str, str] = Field(default_factory=dict)  # by field, a digest of the value that has been taken up
    attempt: int = 1
    first_serial: int = 0  # pods below it are from before a retry or an extension of the finished job
    next_serial: int = 0
    ended: tuple[str, ...] = ()  # pods whose exit has been accounted for
    blamed: tuple[str, ...] = ()  # of those, the ones that had not been told to go, and were not known to lack memory
    last_output: tuple[LastOutput, ...] = ()  # of the newest of all that have ended, for `steadystep logs`
    out_of_memory: bool = False  # the cause of the newest failure
    pace: Pace | None = None
    lost_after: int | None = None  # the step that the job had reached, while a new group is loading a checkpoint
    setbacks: dict[str, Setback] = Field(default_factory=dict)  # by node
    failed_to_run: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # by node: pods, since one last trained
    refusals: Refusals | None = None
    proof: Proof | None = None
    draining_since: float | None = None
    queue: str | None = None  # Kueue's, if that admits the job's pods
    waiting_since: float | None = None  # for room for its minimum
    waited_seconds: float = 0  # before that
    preempted_from: int | None = None  # the size that was taken from it, until it has that again
    regrouped_at: float = 0  # when the roster was issued
    recreation: Recreation | None = None
    last_resize: int = 0  # the generation of the newest one in status
    notices: dict[str, int] = Field(default_factory=dict)  # by pod, the newest that became an event
    turned_away: TurnedAway | None = None
    outvoted_nodes: dict[str, int] = Field(default_factory=dict)  # how often a state differed from the majority's there
    outvoted_pods: dict[str, int] = Field(default_factory=dict)  # how many of each pod's times are counted in that

    @property
    def has_begun(self) -> bool:
        """Whether the job has made a pod since it was created, or opened again."""
        return self.next_serial > self.first_serial


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class JobRef:
    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class StoredJob:
    """A TrainingJob as the API server has it, whether or not its spec and status can be read."""

    ref: JobRef
    resource_version: str
    generation: int
    created: float
    deleting: bool
    ttl_seconds: int | None  # holds even for a spec that cannot be read
    job: TrainingJob | Problem
    status: JobStatus
    internal: InternalStatus
    lacks_replicas: bool = False
    unread_status: Json | None = None  # of a status that cannot be read, the fields that a write must leave as they are

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def to_reopen(self) -> TrainingJob | None:
        """The job, if it has finished, and has been retried or extended since."""
        if not isinstance(self.job, TrainingJob):
            return None
        spec, status = self.job.spec, self.status
        is_retried = status.phase == "Failed" and (spec.attempt or 1) > self.internal.attempt
        is_extended = status.phase == "Succeeded" and status.accepted_duration not in (None, spec.duration)
        return self.job if is_retried or is_extended else None

    @property
    def is_over(self) -> bool:
        return self.finished and not self.to_reopen

    @property
    def active(self) -> TrainingJob | None:
        """The job, if it can be read and is still to be run."""
        return self.job if isinstance(self.job, TrainingJob) and not self.finished and not self.deleting else None

    @property
    def expiry(self) -> float | None:
        """When a finished job is to be deleted."""
        ending = self.status.condition(self.status.phase or "")
        if not self.finished or self.ttl_seconds is None or ending is None:
            return None
        return (unix_time(ending.last_transition_time) or 0) + self.ttl_seconds


def read_job(body: Json) -> StoredJob:
    metadata = body["metadata"]
    job: TrainingJob | Problem
    try:
        job = TrainingJob.model_validate({**body, "status": {}})
    except ValidationError as error:
        job = Problem(Reason.INVALID_SPEC, "; ".join(describe(error)))
    written, unread = body.get("status", {}), None
    try:
        status = JobStatus.read(written)
        internal = InternalStatus.read(status.internal or {})
    except ValidationError as error:
        job = _unreadable(error)
        status, internal = _readable_part(written), InternalStatus()
        unread = {name: value for name, value in written.items() if name not in _EXPLAINING_FIELDS}
    return StoredJob(
        ref=JobRef(metadata["namespace"], metadata["name"], metadata["uid"]),
        resource_version=metadata["resourceVersion"],
        generation=metadata["generation"],
        created=unix_time(metadata["creationTimestamp"]) or 0,
        deleting="deletionTimestamp" in metadata,
        ttl_seconds=body.get("spec", {}).get("ttlSecondsAfterFinished"),
        job=job,
        status=status,
        internal=internal,
        lacks_replicas="replicas" not in body.get("spec", {}),
        unread_status=unread,
    )


def _unreadable(error: ValidationError) -> Problem:
    first = error.errors()[0]
    root = ("status", "internal") if error.title == InternalStatus.__name__ else ("status",)
    field = ".".join(map(str, (*root, *first["loc"])))
    return Problem(Reason.UNREADABLE_STATUS, f"{field} cannot be read, and may be of a later release: {first['msg']}")


def _readable_part(written: Json) -> JobStatus:
    try:
        return JobStatus.read(written)
    except ValidationError as error:
        faulty = {one["loc"][0] for one in error.errors()}
        return JobStatus.read({name: value for name, value in written.items() if name not in faulty})
