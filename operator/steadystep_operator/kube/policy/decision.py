"""What to do about one job. Pure: the reconciler carries it out."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.reasons import Reason
from steadystep_operator.api.status import JobStatus
from steadystep_operator.coordination.membership import has_succeeded, next_roster, removable, training_finished
from steadystep_operator.coordination.roster import Roster
from steadystep_operator.kube.capacity.demand import STARVING_SECONDS, with_releases, with_waiting
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.objects.jobs import Event, InternalStatus
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.observation import UNSCHEDULABLE_SECONDS, Observation
from steadystep_operator.kube.policy.progress import with_drift, with_notices, with_progress, with_storage_health
from steadystep_operator.kube.policy.progress_loss import with_resumption, with_roster
from steadystep_operator.kube.policy.stall import stall_deadline, with_pace
from steadystep_operator.kube.policy.status import final_status, live_status
from steadystep_operator.kube.policy.strategies.recreate import gang_has_succeeded, warnings_between, with_gang

_OBSTACLE_RECHECK_SECONDS = 2.0


@dataclass(frozen=True)
class Decision:
    """In this order: save the status, announce the roster, remove pods, make pods."""

    status: JobStatus
    notices: tuple[Event, ...] = ()  # in the workers' words
    events: tuple[Event, ...] = ()  # besides those that the change of status implies
    roster: Roster | None = None
    removals: tuple[WorkerPod, ...] = ()
    launches: tuple[Launch, ...] = ()
    recheck_seconds: float | None = None


def decide(seen: Observation, grant: Grant) -> Decision:
    seen, resumptions = with_resumption(seen)
    seen, notices = with_notices(with_drift(with_storage_health(with_progress(seen))))
    if gang_has_succeeded(seen) if seen.job.spec.recreates else has_succeeded(seen.members):
        return _conclude(seen, notices, resumptions, succeeded=True)
    if seen.internal.failures.exhausted(seen.job.spec.backoff_limit) and not training_finished(seen.members):
        return _conclude(seen, notices, resumptions, succeeded=False)
    if seen.job.spec.recreates:
        return _decide_for_gang(seen, grant)

    seen, target = with_releases(seen, grant)
    seen = with_waiting(seen, grant)
    internal = seen.internal
    roster = next_roster(internal.roster, seen.members, target) or internal.roster
    next_serial = max([internal.next_serial, *(pod.serial + 1 for pod in seen.pods.values())])
    seen = replace(seen, internal=internal.model_copy(update={"next_serial": next_serial}))
    seen = with_pace(with_roster(seen, roster))
    removals = _removals(seen, target.size)
    return Decision(
        status=live_status(seen, grant),
        notices=notices,
        events=resumptions,
        roster=roster,
        removals=removals,
        launches=_launches(seen, grant, removals),
        recheck_seconds=_next_deadline(seen),
    )


def leftovers(pods: Iterable[WorkerPod], internal: InternalStatus) -> tuple[WorkerPod, ...]:
    """The pods of a finished job that still hold room. Those that have ended, or are ending, stay for their logs."""
    return tuple(
        pod for pod in pods if not pod.terminating and (pod.lingering or (pod.live and pod.name not in internal.ended))
    )


def _decide_for_gang(before: Observation, grant: Grant) -> Decision:
    seen, launches = with_gang(with_waiting(before, grant), grant)
    kept = seen.internal.roster.members
    return Decision(
        status=live_status(seen, grant),
        events=warnings_between(before, seen),
        removals=tuple(pod for name, pod in seen.pods.items() if name not in kept and not pod.terminating),
        launches=launches,
        recheck_seconds=_next_deadline(seen),
    )


def _conclude(seen: Observation, notices: tuple[Event, ...], events: tuple[Event, ...], *, succeeded: bool) -> Decision:
    status = final_status(seen, succeeded=succeeded)
    return Decision(status, notices, events, removals=leftovers(seen.pods.values(), seen.internal))


def _removals(seen: Observation, keep: int) -> tuple[WorkerPod, ...]:
    released = removable(seen.internal.roster, seen.members, keep)
    if training_finished(seen.members):
        # Their reports are the evidence of success, and their logs the job's last.
        released -= {name for name, member in seen.members.items() if member.in_phase("finished")}
    return tuple(pod for name, pod in seen.pods.items() if name in released and not pod.terminating)


def _launches(seen: Observation, grant: Grant, removals: tuple[WorkerPod, ...]) -> tuple[Launch, ...]:
    if seen.now < seen.internal.failures.retry_at:
        return ()
    # A leaver that is still finishing its step counts: there are never more pods than were asked for.
    present = sum(pod.live and pod not in removals for pod in seen.pods.values())
    first_rank = len(seen.held)
    return tuple(
        Launch(seen.internal.next_serial + index, node, grant.size, first_rank + index)
        for index, node in enumerate(grant.additions[: max(0, seen.wanted - present)])
    )


def _next_deadline(seen: Observation) -> float | None:
    """When time alone will change the decision."""
    moments = [seen.internal.failures.retry_at, *(setback.until for setback in seen.internal.setbacks.values())]
    for pod in seen.pods.values():
        moments += [pod.deadline or 0, (pod.unschedulable_since or 0) + UNSCHEDULABLE_SECONDS]
    if seen.internal.waiting_since:
        moments.append(seen.internal.waiting_since + STARVING_SECONDS)
    if seen.internal.pace:
        moments.append(stall_deadline(seen.internal.pace))
    if seen.obstacle or any(pod.problem and pod.problem.reason == Reason.CLAIM_NOT_BOUND for pod in seen.pods.values()):
        moments.append(seen.now + _OBSTACLE_RECHECK_SECONDS)
    return min((moment - seen.now for moment in moments if moment > seen.now), default=None)
