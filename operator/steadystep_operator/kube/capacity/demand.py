"""What one job asks of the allocator, and how it takes the answer. Pure."""

from collections import Counter
from dataclasses import dataclass, replace

from steadystep.contract.batch import exact_sizes
from steadystep.contract.messages import Cause
from steadystep_operator.allocation.snapshot import Forecast, Grant, ReplicaRequest
from steadystep_operator.coordination.membership import is_settled, training_finished
from steadystep_operator.coordination.roster import Target
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.quotas import Footprint, pod_footprint
from steadystep_operator.kube.objects.resources import pod_constraints, pod_needs
from steadystep_operator.kube.policy.observation import Observation

STARVING_SECONDS = 300  # of waiting for its minimum, before nodes are set aside for a job
UNMOVED_SECONDS = 600  # for which a group is left alone before it may be moved


@dataclass(frozen=True)
class Demand:
    request: ReplicaRequest  # without its charges, which depend on the quotas of the moment
    footprint: Footprint
    wakes_autoscaler: bool = False

    @property
    def is_met(self) -> bool:
        held = len(self.request.held)
        return held == self.request.wanted and not 0 < held < self.request.minimum


def demand_of(seen: Observation, forecast: Forecast | None) -> Demand:
    internal, template = seen.internal, seen.internal.template
    held = {pod.name: pod.node for pod in _kept(seen)}
    spec = template.spec if template else {"containers": []}
    request = ReplicaRequest(
        key=seen.job.metadata.uid,
        wanted=seen.wanted if _may_grow(seen) else min(seen.wanted, len(held)),
        minimum=seen.job.spec.min_replicas,
        needs=pod_needs(spec),
        constraints=replace(pod_constraints(spec), avoided=frozenset(internal.setbacks)),
        held=tuple(held.values()),
        releasing=tuple(pod.node for name, pod in seen.pods.items() if name not in held and pod.will_free(seen.now)),
        pausable=seen.pausable,
        created=seen.created,
        namespace=seen.job.metadata.namespace,
        priority=seen.priority.value,
        preempts=seen.priority.preempts,
        within=template.within if template else None,
        starving=internal.waiting_since is not None and seen.now >= internal.waiting_since + STARVING_SECONDS,
        movable=_is_movable(seen),
        sizes=_exact_sizes(seen, max(seen.wanted, len(held))) if seen.job.spec.recreates else None,
        forecast=forecast,
    )
    return Demand(request, pod_footprint(spec, seen.priority.name), seen.job.spec.placement.wake_autoscaler)


def with_releases(seen: Observation, grant: Grant) -> tuple[Observation, Target]:
    """Mark the members that the grant takes away, so that they leave in good order."""
    spec, seats = seen.job.spec, seen.internal.roster.members
    left, released = Counter(() if training_finished(seen.members) else grant.releases), set()
    for pod in reversed(_kept(seen)):
        if left[pod.node]:
            left[pod.node] -= 1
            released.add(pod.name)

    size, holders = grant.size, [member.name for member in seen.seated if member.willing]
    if holders and not seen.pausable and released.issuperset(holders):
        # The run would go with them, so one stays until a joiner has its state.
        released.remove(holders[0])
        size += 1
    cause: Cause | None = None
    if not released.isdisjoint(seats):
        cause = grant.cause or ("scale" if all(member.wanted for member in seen.seated) else None)
    members = {name: replace(one, wanted=False) if name in released else one for name, one in seen.members.items()}
    return replace(seen, members=members), Target(size, spec.min_replicas, spec.batch.max_micro_size, cause=cause)


def with_waiting(seen: Observation, grant: Grant) -> Observation:
    """Keep the time that the job spends below its minimum, and the size that was taken from it."""
    internal, held = seen.internal, len(seen.held)
    since, waited = internal.waiting_since, internal.waited_seconds
    if seen.wanted and _may_grow(seen) and held + len(grant.additions) < seen.job.spec.min_replicas:
        since = since or seen.now
    elif since:
        waited += max(0, seen.now - since)
        since = None

    before = internal.preempted_from
    if grant.cause == "preemption":
        before = max(before or 0, held + len(grant.releases))
    elif before and grant.size >= min(before, seen.wanted):
        before = None
    changes = {"waiting_since": since, "waited_seconds": waited, "preempted_from": before}
    return replace(seen, internal=internal.model_copy(update=changes))


def _kept(seen: Observation) -> list[WorkerPod]:
    """A job that wants fewer pods gives up those that have not joined yet before any that trains."""
    held, seats = seen.held, seen.internal.roster.members
    joining = [pod.name for pod in held if pod.name not in seats]
    joining.sort(key=lambda name: not seen.members[name].in_phase("ready"))
    surplus = set(joining[max(0, seen.wanted - (len(held) - len(joining))) :])
    return [pod for pod in held if pod.name not in surplus]


def _exact_sizes(seen: Observation, most: int) -> frozenset[int]:
    return frozenset(exact_sizes(seen.job.spec.batch.global_size, seen.job.spec.workers_per_replica, most))


def _may_grow(seen: Observation) -> bool:
    return seen.obstacle is None and not training_finished(seen.members)


def _is_movable(seen: Observation) -> bool:
    roster = seen.internal.roster
    return (
        seen.now >= seen.internal.regrouped_at + UNMOVED_SECONDS
        and _may_grow(seen)
        and not roster.halt
        and not seen.job.spec.recreates
        and is_settled(roster, seen.members)
        and len(seen.held) == len(roster.members)
    )
