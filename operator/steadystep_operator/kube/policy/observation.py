"""One job at one instant, and what follows from it before any room is asked for. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from steadystep.contract.messages import Exit
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.coordinator import Replica
from steadystep_operator.coordination.roster import Member
from steadystep_operator.kube.manifests.pod_template import ResolvedTemplate
from steadystep_operator.kube.objects.jobs import InternalStatus, Setback
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.priorities import PriorityClass

UNSCHEDULABLE_SECONDS = 15  # before a pod is tried on another node
SETBACK_SECONDS = 60  # longer than Kubernetes takes to call a dead node NotReady


@dataclass(frozen=True)
class Observation:
    job: TrainingJob
    created: float
    status: JobStatus  # as last worked out
    internal: InternalStatus
    pods: Mapping[str, WorkerPod]  # oldest first, as are the members
    members: Mapping[str, Member]
    priority: PriorityClass
    obstacle: Problem | None  # why no pod may be made
    now: float

    @property
    def seated(self) -> list[Member]:
        """The group's members that are still running."""
        names = self.internal.roster.members
        return [self.members[name] for name in names if name in self.members and self.members[name].running]

    @property
    def held(self) -> list[WorkerPod]:
        """The pods that are in the group to stay, or on their way into it."""
        roster = self.internal.roster
        return [
            self.pods[name]
            for name, member in self.members.items()
            if member.willing and (name in roster.members or not (member.generation or name in roster.leavers))
        ]

    @property
    def pausable(self) -> bool:
        has_started = not all(member.in_phase("starting") for member in self.seated)
        return self.job.spec.checkpoint.claim_name is not None or not has_started

    @property
    def wanted(self) -> int:
        spec = self.job.spec
        if spec.wanted_replicas or self.pausable:
            return spec.wanted_replicas
        return max(spec.min_replicas, sum(member.willing for member in self.seated))


def with_blueprint(
    internal: InternalStatus, drawn: ResolvedTemplate | None, pods: Sequence[WorkerPod]
) -> InternalStatus:
    """Take up the job's present template, unless a group is training with an earlier one."""
    running = (pod.name for pod in pods if pod.live and pod.endpoint)  # a gang is on the roster before it runs
    if drawn == internal.template or any(name in internal.roster.members for name in running):
        return internal
    if internal.template and internal.recreation and internal.recreation.cause != "failure":
        return internal  # a resize under Recreate is no pause
    return internal.model_copy(update={"template": drawn, "revision": internal.revision + 1})


def is_turned_down(pod: WorkerPod, now: float) -> bool:
    return pod.unschedulable_since is not None and now - pod.unschedulable_since >= UNSCHEDULABLE_SECONDS


def as_replica(pod: WorkerPod, internal: InternalStatus, domain: tuple[str, ...], *, misplaced: bool) -> Replica:
    return Replica(
        name=pod.name,
        endpoint=pod.endpoint,
        wanted=not pod.terminating and not misplaced and pod.revision == internal.revision,
        ended=pod.termination is not None,
        last_report=pod.termination.report if pod.termination else None,
        domain=domain,
    )


def with_setbacks(seen: Observation) -> Observation:
    """Keep the job off nodes on which a pod could not run, so that its replacement goes elsewhere."""
    setbacks = {node: setback for node, setback in seen.internal.setbacks.items() if setback.until > seen.now}
    for name, pod in seen.pods.items():
        if pod.node not in setbacks and (problem := _node_problem(pod, seen.members[name])):
            message = f"pod {name} on node {pod.node}: {problem.message}"
            setbacks[pod.node] = Setback(reason=problem.reason, message=message, until=seen.now + SETBACK_SECONDS)
    return replace(seen, internal=seen.internal.model_copy(update={"setbacks": setbacks}))


def reported_exit(member: Member) -> Exit | None:
    return member.report.exit if member.report else None


def _node_problem(pod: WorkerPod, member: Member) -> Problem | None:
    if pod.termination:
        never_ran = not pod.termination.exit and not pod.terminating
        return (pod.problem or Problem(Reason.POD_FAILED, "it ended without running")) if never_ran else None
    # Also while it is terminating: on a dead node it stays so.
    if member.lost and not reported_exit(member):
        return Problem(Reason.AGENT_SILENT, "its agent does not answer; the node may be down, or the network closed")
    return pod.problem if pod.unschedulable_since is not None and pod.live and not member.wanted else None
