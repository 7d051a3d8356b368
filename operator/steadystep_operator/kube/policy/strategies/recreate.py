"""A Recreate job's pods: they have no agents, start together, and are replaced together. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from steadystep.contract.messages import Cause, Phase, Report
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.reasons import Reason
from steadystep_operator.api.status import ResizeRecord
from steadystep_operator.coordination.failures import was_killed
from steadystep_operator.coordination.membership import is_settled
from steadystep_operator.coordination.roster import Member, Roster
from steadystep_operator.kube.manifests.pods import Launch, pod_name
from steadystep_operator.kube.objects.jobs import Event, Recreation
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.times import timestamp
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.resizes import with_resize

_OUTPUT_LOST = Event(
    Reason.RESTARTED_FROM_ZERO,
    "the pods are being replaced, and without spec.checkpoint.claimName their output goes with them: "
    "the script starts over, unless it saves elsewhere",
    warning=True,
)


def gang_members(pods: Sequence[WorkerPod], roster: Roster, is_unfit: Callable[[WorkerPod], bool]) -> dict[str, Member]:
    """What agents would have reported, as far as the kubelets tell it."""
    seated = [pod for pod in pods if pod.name in roster.members]
    # When one is taken away the others fail too, and that is no fault of theirs.
    is_whole = len(seated) == len(roster.members) and not any(
        pod.terminating or pod.disrupted or is_unfit(pod) for pod in seated
    )

    killed = {
        pod.name for pod in seated if pod.termination and pod.termination.exit and was_killed(pod.termination.exit)
    }
    answerable = (killed or set(roster.members)) if is_whole else set()

    def member(pod: WorkerPod) -> Member:
        phase: Phase = "training" if pod.endpoint or pod.termination else "starting"
        report = Report(phase=phase, generation=roster.number)
        # One that is done keeps its seat until all are.
        is_lost = pod.termination is not None and not (pod.name in roster.members and _is_done(pod))
        return Member(pod.name, report, wanted=pod.name in answerable, lost=is_lost)

    return {pod.name: member(pod) for pod in pods}


def gang_has_succeeded(seen: Observation) -> bool:
    names = seen.internal.roster.members
    return bool(names) and all(name in seen.pods and _is_done(seen.pods[name]) for name in names)


def with_gang(seen: Observation, grant: Grant) -> tuple[Observation, tuple[Launch, ...]]:
    """Disband the gang or begin one, if either is due. Pods that are not on the roster are to be removed."""
    roster = seen.internal.roster
    if roster.members:
        cause = _cause_to_disband(seen, grant)
        return _disbanded(seen, cause) if cause else _with_recreation_recorded(seen), ()
    if not seen.wanted:
        return replace(seen, internal=seen.internal.model_copy(update={"recreation": None})), ()
    # Never two at once: both would write to the output folder.
    may_still_run = any(not pod.termination and pod.will_free(seen.now) for pod in seen.pods.values())
    if may_still_run or not 0 < grant.size == len(grant.additions) or seen.now < seen.internal.failures.retry_at:
        return seen, ()

    first, before = seen.internal.next_serial, seen.internal.recreation
    launches = tuple(Launch(first + rank, node, grant.size, rank) for rank, node in enumerate(grant.additions))
    names = tuple(pod_name(seen.job, launch.serial) for launch in launches)
    roster = Roster(
        number=roster.number + 1, members=names, size=seen.wanted, cause=before.cause if before else "start"
    )
    changes = {"roster": roster, "next_serial": first + grant.size, "regrouped_at": seen.now}
    return replace(seen, internal=seen.internal.model_copy(update=changes)), launches


def warnings_between(before: Observation, after: Observation) -> tuple[Event, ...]:
    is_replaced = before.internal.recreation is None and after.internal.recreation is not None
    return (_OUTPUT_LOST,) if is_replaced and after.job.spec.checkpoint.claim_name is None else ()


def _is_done(pod: WorkerPod) -> bool:
    """A script that is told to stop may well exit with 0."""
    ending = pod.termination.exit if pod.termination else None
    return ending is not None and ending.code == 0 and not pod.terminating and not pod.disrupted


def _was_taken_away(pod: WorkerPod | None) -> bool:
    """The same whether it is first seen stopping, ended or gone. Only a deletion makes a pod go."""
    return pod is None or (not pod.lost_with_node and (pod.terminating or pod.disrupted))


def _cause_to_disband(seen: Observation, grant: Grant) -> Cause | None:
    roster, seated = seen.internal.roster, seen.seated
    if len(seated) < len(roster.members) or not all(member.wanted for member in seated):
        return "drain" if any(_was_taken_away(seen.pods.get(name)) for name in roster.members) else "failure"
    if seen.wanted and any(_is_done(seen.pods[name]) for name in roster.members):
        return None  # it is about to finish
    if grant.releases:
        return grant.cause or "scale"
    # It grows only into room that is free now, so that it does not stand still waiting for it.
    return "scale" if len(roster.members) < grant.size == len(roster.members) + len(grant.additions) else None


def _disbanded(seen: Observation, cause: Cause) -> Observation:
    internal = seen.internal
    ran = Recreation(cause=cause, replicas=seen.status.replicas, since=seen.now) if seen.status.replicas else None
    changes = {"roster": internal.roster.model_copy(update={"members": ()}), "recreation": internal.recreation or ran}
    members = {name: replace(member, wanted=False) for name, member in seen.members.items()}
    return replace(seen, members=members, internal=internal.model_copy(update=changes))


def _with_recreation_recorded(seen: Observation) -> Observation:
    roster, before = seen.internal.roster, seen.internal.recreation
    if before is None or not is_settled(roster, seen.members):
        return seen
    workers = seen.job.spec.workers_per_replica
    resize = ResizeRecord(
        generation=roster.number,
        cause=before.cause,
        from_world_size=before.replicas * workers,
        to_world_size=len(roster.members) * workers,
        pause_seconds=round(seen.now - before.since, 1),
        time=timestamp(seen.now),
    )
    return replace(
        seen, status=with_resize(seen.status, resize), internal=seen.internal.model_copy(update={"recreation": None})
    )
