"""Keeps a job at the size that it had when a joiner was turned away, until another is worth trying. Pure."""

from steadystep.contract.messages import Exit
from steadystep_operator.api.model import timestamp
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.objects.jobs import TurnedAway
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.observation import Observation, PodGroup
from steadystep_operator.kube.policy.strategies import strategy_of
from steadystep_operator.plurals import count

# Each try pauses the job, and may take GPUs from another.
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 900, 6 * 3600
_NODES_REMEMBERED = 32


def is_spared(group: PodGroup, pod: WorkerPod) -> bool:
    """Whether it was turned away, and the job has its minimum without it."""
    return _refusal(group, pod) is not None and len(group.held) >= group.spec.min_replicas


def next_turned_away(seen: Observation) -> TurnedAway | None:
    """Takes in the pods that have ended since the last reconcile."""
    group, record = seen.group, seen.internal.turned_away
    if not group.seated:
        return None  # the next group starts afresh, so nobody is left to differ from
    for name, pod in group.pods.items():
        if name not in seen.internal.ended and (refusal := _refusal(group, pod)):
            record = _after(record, seen, pod, refusal)
    has_grown = record and not size_limit(record, seen) and group.settled and len(group.seated) > record.size
    return None if has_grown else record


def size_limit(record: TurnedAway | None, seen: Observation) -> int | None:
    """An edit of the spec lifts it at once."""
    holds = record and record.job_generation == seen.job.metadata.generation and seen.now < record.retry_at
    return record.size if record and holds else None


def turned_away_problem(seen: Observation) -> Problem | None:
    record = seen.internal.turned_away
    if record is None or seen.group.wanted >= seen.job.spec.wanted_replicas or not seen.group.limit:
        return None
    plan = f"The job keeps to {count(record.size, 'replica')}, and tries again at {timestamp(record.retry_at)}"
    return Problem(Reason.JOINER_TURNED_AWAY, f"{record.message}\n{plan}.")


def _refusal(group: PodGroup, pod: WorkerPod) -> Exit | None:
    ending = pod.exit or group.members[pod.name].exit
    # A package index that is down must not fail a job that trains.
    is_refused = ending and (ending.turned_away or (group.seated and pod.termination and pod.termination.unprepared))
    return ending if is_refused and strategy_of(group.spec).reports_progress else None


def _after(before: TurnedAway | None, seen: Observation, pod: WorkerPod, refusal: Exit) -> TurnedAway:
    generation = seen.job.metadata.generation
    if before and size_limit(before, seen):
        tries, retry_at = before.tries, before.retry_at  # joiners that come together are one try
    else:
        tries = before.tries + 1 if before and before.job_generation == generation else 1
        retry_at = seen.now + min(FIRST_WAIT_SECONDS * 2 ** min(tries - 1, 30), LONGEST_WAIT_SECONDS)
    others = [node for node in (before.nodes if before else ()) if node != pod.node]
    return TurnedAway(
        message=f"pod {pod.name} on node {pod.node}: {refusal.message}",
        # Those with a seat prove themselves next. Any others would only pause the job again.
        size=max(seen.job.spec.min_replicas, sum(member.willing for member in seen.group.seated)),
        job_generation=generation,
        tries=tries,
        retry_at=retry_at,
        nodes=(*others, pod.node)[-_NODES_REMEMBERED:],
    )
