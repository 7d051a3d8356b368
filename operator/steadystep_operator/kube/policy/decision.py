"""What to do about one job. Pure: the reconciler carries it out."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.reasons import Reason
from steadystep_operator.api.status import JobStatus
from steadystep_operator.coordination.roster import Roster
from steadystep_operator.kube.manifests.budget import Budget
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.objects.jobs import Event, InternalStatus
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.edits import accepted_duration
from steadystep_operator.kube.policy.finished import reopened_status
from steadystep_operator.kube.policy.observation import STARVING_SECONDS, Observation
from steadystep_operator.kube.policy.placement.drains import budget, drain_deadlines
from steadystep_operator.kube.policy.placement.kueue import within_admission
from steadystep_operator.kube.policy.placement.refusals import probing, retry_at
from steadystep_operator.kube.policy.placement.waits import given_up_at, overdue_at
from steadystep_operator.kube.policy.progress import (
    new_notices,
    new_resizes,
    reported_status,
    with_resizes,
    with_warnings,
)
from steadystep_operator.kube.policy.progress_loss import lost_after, progress_loss
from steadystep_operator.kube.policy.stall import next_pace, stall_deadline
from steadystep_operator.kube.policy.status import conclusion, final_status, live_status
from steadystep_operator.kube.policy.strategies import strategy_of
from steadystep_operator.kube.policy.strategies.base import Regrouping


@dataclass(frozen=True)
class Decision:
    """In this order: save the status, announce the roster, remove pods, make pods."""

    status: JobStatus
    roster: Roster | None
    removals: tuple[WorkerPod, ...]
    launches: tuple[Launch, ...]
    notices: tuple[Event, ...]  # in the workers' words
    events: tuple[Event, ...]  # besides those that the change of status implies
    recheck_seconds: float | None
    probes: tuple[str, ...] = ()  # the node of each
    budget: Budget | None = None  # None leaves it as it is


def decide(seen: Observation, grant: Grant) -> Decision:
    grant = within_admission(seen, grant)
    proof, probes = probing(seen, grant.probes)
    loss, resizes = progress_loss(seen), new_resizes(seen)
    heard, notices = new_notices(seen)
    status = with_warnings(reported_status(seen, loss), notices, seen.now)
    strategy, step = strategy_of(seen.job.spec), status.step or 0

    if ending := conclusion(seen, step):
        change = Regrouping(seen.group, seen.internal, leftovers(seen.group.pods.values(), seen.internal))
    else:
        change = strategy.regroup(seen, grant)
    roster, status = change.group.roster, with_resizes(status, [*resizes, *change.resizes])
    succeeded = ending is not None and ending.reason == Reason.COMPLETED
    status = replace(status, accepted_duration=accepted_duration(seen, succeeded=succeeded))
    internal = replace(
        change.internal,
        roster=roster,
        regrouped_at=seen.now if roster.number > seen.group.roster.number else seen.internal.regrouped_at,
        pace=next_pace(seen, step) if strategy.reports_progress and not ending else seen.internal.pace,
        lost_after=lost_after(seen, change.group, step),
        last_resize=resizes[-1].generation if resizes else seen.internal.last_resize,
        notices=heard,
        proof=proof,
    )

    after = replace(seen, status=status, internal=internal, group=change.group)
    events = (Event(loss.problem.reason, loss.problem.message, warning=True), *change.events) if loss else change.events
    if succeeded and status.accepted_duration != seen.job.spec.duration:
        # The shorter run ended before its workers could be stopped.
        status = reopened_status(seen.job, status, internal, seen.group.pods.values(), seen.now)
        return Decision(status, None, change.removals, (), notices, events, None)
    if ending:
        return Decision(final_status(after, ending), None, change.removals, (), notices, events, None)
    status = live_status(after, grant)
    launches = tuple(replace(one, alternatives=grant.alternatives) for one in change.launches)
    recheck, allowed = _next_deadline(after), budget(after, grant, launches)
    return Decision(status, roster, change.removals, launches, notices, events, recheck, probes, allowed)


def leftovers(pods: Iterable[WorkerPod], internal: InternalStatus) -> tuple[WorkerPod, ...]:
    """The pods of a finished job that still hold room. Those that have ended, or are ending, stay for their logs."""
    return tuple(
        pod for pod in pods if not pod.terminating and (pod.lingering or (pod.live and pod.name not in internal.ended))
    )


def _next_deadline(seen: Observation) -> float | None:
    """When time alone will change the decision."""
    moments = [seen.internal.failures.retry_at, *(setback.until for setback in seen.internal.setbacks.values())]
    for pod in seen.group.pods.values():
        moments += [pod.deadline or 0, overdue_at(pod) or 0, given_up_at(pod) or 0]
    moments += [*drain_deadlines(seen), *strategy_of(seen.job.spec).deadlines(seen)]
    if refusals := seen.internal.refusals:
        moments.append(retry_at(refusals, seen))
    if seen.internal.proof:
        moments.append(seen.internal.proof.until)
    if seen.internal.waiting_since:
        moments.append(seen.internal.waiting_since + STARVING_SECONDS)
    if seen.internal.turned_away:
        moments.append(seen.internal.turned_away.retry_at)
    if seen.internal.pace:
        moments.append(stall_deadline(seen.internal.pace))
    return min((moment - seen.now for moment in moments if moment > seen.now), default=None)
