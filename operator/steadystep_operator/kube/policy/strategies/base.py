"""What the operator asks of a resize strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.model import Json
from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.status import ResizeRecord
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.membership import Members
from steadystep_operator.coordination.roster import Member
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.objects.jobs import Event, InternalStatus, ResolvedTemplate
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.observation import Observation, PodGroup

Ask = Callable[[], Members]  # asks the pods' agents


@dataclass(frozen=True)
class Regrouping:
    """What a strategy makes of a grant."""

    group: PodGroup  # with the roster to save
    internal: InternalStatus
    removals: tuple[WorkerPod, ...]
    launches: tuple[Launch, ...] = ()
    resizes: tuple[ResizeRecord, ...] = ()  # that no worker will report
    events: tuple[Event, ...] = ()


class Strategy(Protocol):
    reports_progress: bool  # whether the job tells of its steps and checkpoints

    def prepare(self, trainer: Json) -> None:
        """Changes the trainer container, as a template is resolved."""
        return

    def pod(self, job: TrainingJob, template: ResolvedTemplate, revision: int, launch: Launch) -> Json: ...

    def services(self, job: TrainingJob) -> list[Json]:
        return []

    def members(self, pods: list[WorkerPod], internal: InternalStatus, misplaced: set[str], ask: Ask) -> Members:
        """`misplaced` names the pods whose node is down, or which the scheduler has turned down."""

    def sizes(self, spec: TrainingJobSpec, most: int) -> frozenset[int] | None:
        """The only numbers of replicas that the job can run with. None is any."""
        return None

    def left_early(self, member: Member) -> bool:
        """Whether its exit with 0 came before its work was done."""
        return False

    def problem(self, seen: Observation) -> Problem | None:
        """One that only this strategy can have."""
        return None

    def deadlines(self, seen: Observation) -> list[float]:
        """When time alone changes what it does."""
        return []

    def success(self, group: PodGroup, step: int) -> str | None:
        """The evidence, if the job has succeeded."""

    def regroup(self, seen: Observation, grant: Grant) -> Regrouping: ...
