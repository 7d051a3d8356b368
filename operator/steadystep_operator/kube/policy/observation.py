"""One job at one instant: all that a decision is made from. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.model import Json
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.membership import is_settled, training_finished
from steadystep_operator.coordination.roster import Member, Roster
from steadystep_operator.kube.objects.jobs import InternalStatus, ResolvedTemplate
from steadystep_operator.kube.objects.pods import Probe, WorkerPod
from steadystep_operator.kube.objects.priorities import PriorityClass
from steadystep_operator.kube.objects.volumes import VolumeClaim
from steadystep_operator.kube.objects.workloads import Workload

STARVING_SECONDS = 300  # of waiting for its minimum, before nodes are set aside for a job


@dataclass(frozen=True)
class PodGroup:
    """A job's pods, how each fares, and the roster that says which of them train together."""

    spec: TrainingJobSpec
    roster: Roster
    pods: Mapping[str, WorkerPod]  # oldest first, as are the members
    members: Mapping[str, Member]
    limit: int | None = None  # on its size, after a joiner was turned away
    draining: frozenset[str] = frozenset()  # the pods whose nodes are being drained
    evicted: frozenset[str] = frozenset()  # the pods whose quota Kueue has taken back

    @property
    def on_roster(self) -> dict[str, Member]:
        """Only these speak for the job: a pod that has left knows an older step."""
        return {name: member for name, member in self.members.items() if name in self.roster.members}

    @property
    def seated(self) -> list[Member]:
        """The roster's members that are still running, in its order."""
        names = self.roster.members
        return [self.members[name] for name in names if name in self.members and self.members[name].running]

    @property
    def held(self) -> list[WorkerPod]:
        """The pods that are on the roster to stay, or on their way onto it."""
        roster = self.roster
        return [
            self.pods[name]
            for name, member in self.members.items()
            if member.willing and (name in roster.members or not (member.generation or name in roster.leavers))
        ]

    @property
    def outgoing(self) -> list[WorkerPod]:
        """The pods on draining nodes that it has beyond its wish. They train on until their replacements do."""
        if not self.draining or not self.wanted or self.spec.recreates:
            return []
        held = self.held
        moving = [pod for pod in held if pod.name in self.draining and pod.name in self.roster.members]
        return moving[: max(0, len(held) - self.wanted)]

    @property
    def kept(self) -> list[WorkerPod]:
        """A job that wants fewer pods than it holds gives up those that have not joined yet before any that trains."""
        outgoing = self.outgoing
        held = [pod for pod in self.held if pod not in outgoing]
        joining = [pod.name for pod in held if pod.name not in self.roster.members]
        joining.sort(key=lambda name: not self.members[name].in_phase("ready"))
        surplus = set(joining[max(0, self.wanted - (len(held) - len(joining))) :])
        return [pod for pod in held if pod.name not in surplus]

    @property
    def pausable(self) -> bool:
        has_started = not all(member.in_phase("starting") for member in self.seated)
        return self.spec.checkpoint.outlives_pods or not has_started

    @property
    def wanted(self) -> int:
        if self.spec.wanted_replicas or self.pausable:
            return min(self.spec.wanted_replicas, self.limit or self.spec.wanted_replicas)
        return max(self.spec.min_replicas, sum(member.willing for member in self.seated))

    @property
    def settled(self) -> bool:
        return is_settled(self.roster, self.members)

    @property
    def finished(self) -> bool:
        return training_finished(self.members)


@dataclass(frozen=True)
class Surroundings:
    """What the cluster has to say about the job's next pod."""

    template: ResolvedTemplate | None = None  # to make it from: the one in force, with defaults and Kueue's additions
    admitted: Json | None = None  # its spec as admission would leave it; None if that is not known
    volumes: Sequence[VolumeClaim] = ()
    volume_nodes: tuple[str, ...] = ()  # where other pods hold a volume of its that only one node can mount
    other_gpus: str = ""  # the device classes that it could ask for, if no node has its resource
    is_repelled: bool = False  # another pod's anti-affinity may bear on it
    probes: Sequence[Probe] = ()
    can_probe: bool = True
    changed_at: float = 0  # when the cluster last changed in a way that could turn a refusal


@dataclass(frozen=True)
class Admission:
    """What Kueue lets the job have."""

    workloads: Sequence[Workload]
    prefix: str  # of the names of those that describe its present pods
    gang: Workload | None  # the one for its minimum
    next: Workload | None  # an admitted one like those that new pods are to be counted under
    evicted: frozenset[str]


@dataclass(frozen=True)
class Observation:
    job: TrainingJob
    created: float
    status: JobStatus  # as last worked out
    internal: InternalStatus
    group: PodGroup
    priority: PriorityClass
    obstacle: Problem | None  # why no pod may be made
    now: float
    pending_edits: Sequence[str] = ()
    surroundings: Surroundings = Surroundings()
    admission: Admission | None = None  # None unless the job is Kueue's

    @property
    def may_grow(self) -> bool:
        return self.obstacle is None and not self.group.finished

    @property
    def awaits_unwatched(self) -> bool:
        """Whether it waits for something that no watch would tell of, such as a claim."""
        reasons = (pod.problem.reason for pod in self.group.pods.values() if pod.problem)
        return self.obstacle is not None or Reason.CLAIM_NOT_BOUND in reasons

    @property
    def lacks_pods(self) -> bool:
        return len(self.group.held) < self.group.wanted + len(self.group.draining) and not self.group.finished


def with_template(
    internal: InternalStatus, present: ResolvedTemplate | None, pods: Sequence[WorkerPod]
) -> InternalStatus:
    """Take up the job's present template, unless a group is training with an earlier one."""
    running = (pod.name for pod in pods if pod.live and pod.endpoint)  # a pod may be on the roster before it runs
    if present == internal.template or any(name in internal.roster.members for name in running):
        return internal
    if internal.template and internal.recreation and internal.recreation.cause != "failure":
        return internal  # pods that are being replaced for a resize have not paused
    return replace(internal, template=present, revision=internal.revision + 1)


def with_waiting(seen: Observation, group: PodGroup, grant: Grant) -> InternalStatus:
    """Keep the time that `group` spends below its minimum, and the size that the job had before a preemption."""
    held, since, waited = len(group.held), seen.internal.waiting_since, seen.internal.waited_seconds
    if group.wanted and seen.may_grow and held + len(grant.additions) < group.spec.min_replicas:
        since = since or seen.now
    elif since:
        waited += max(0, seen.now - since)
        since = None

    before = seen.internal.preempted_from
    if grant.cause == "preemption":
        before = max(before or 0, len(seen.group.kept))
    elif before and grant.size >= min(before, group.wanted):
        before = None
    return replace(seen.internal, waiting_since=since, waited_seconds=waited, preempted_from=before)
