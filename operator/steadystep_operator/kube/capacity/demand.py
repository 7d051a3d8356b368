"""What one job asks of the allocator. Pure."""

from dataclasses import dataclass, replace

from steadystep_operator.allocation.snapshot import Forecast, Request
from steadystep_operator.kube.objects.quotas import Footprint, pod_footprint
from steadystep_operator.kube.objects.resources import pod_constraints, pod_needs
from steadystep_operator.kube.policy.faulty_nodes import faulty_nodes
from steadystep_operator.kube.policy.observation import STARVING_SECONDS, Observation
from steadystep_operator.kube.policy.strategies import strategy_of

UNMOVED_SECONDS = 600  # for which a group is left alone before it may be moved


@dataclass(frozen=True)
class Demand:
    """A request, with what quotas and the node autoscaler need to know besides."""

    request: Request  # without its charges, which depend on the quotas of the moment
    footprint: Footprint
    wakes_autoscaler: bool = False

    @property
    def is_met(self) -> bool:
        held = len(self.request.held)
        is_well_placed = self.request.constraints.faulty.isdisjoint(self.request.held)
        return held == self.request.wanted and not 0 < held < self.request.minimum and is_well_placed


def demand_of(seen: Observation, forecast: Forecast | None) -> Demand:
    internal, template, group = seen.internal, seen.internal.template, seen.group
    held = {pod.name: pod.node for pod in group.kept}
    spec = template.spec if template else {"containers": []}
    sizes = strategy_of(group.spec).sizes(group.spec, max(group.wanted, len(held)))
    # With no claim, the state can only move from pod to pod, which takes two.
    can_move = seen.may_grow and (group.pausable or group.wanted > 1)
    faulty = faulty_nodes(internal) if can_move else frozenset()
    request = Request(
        key=seen.job.metadata.uid,
        wanted=group.wanted if seen.may_grow else min(group.wanted, len(held)),
        minimum=group.spec.min_replicas,
        needs=pod_needs(spec),
        constraints=replace(pod_constraints(spec), avoided=frozenset(internal.setbacks), faulty=faulty),
        held=tuple(held.values()),
        releasing=tuple(pod.node for name, pod in group.pods.items() if name not in held and pod.will_free(seen.now)),
        pausable=group.pausable,
        created=seen.created,
        namespace=seen.job.metadata.namespace,
        priority=seen.priority.value,
        preempts=seen.priority.preempts,
        within=template.within if template else None,
        starving=internal.waiting_since is not None and seen.now >= internal.waiting_since + STARVING_SECONDS,
        movable=sizes is None and _is_left_alone(seen),  # a move takes one replica away at a time
        sizes=sizes,
        forecast=forecast,
        suspect=frozenset(internal.turned_away.nodes if internal.turned_away else ()),
    )
    return Demand(request, pod_footprint(spec, seen.priority.name), group.spec.placement.wake_autoscaler)


def _is_left_alone(seen: Observation) -> bool:
    group = seen.group
    if seen.now < seen.internal.regrouped_at + UNMOVED_SECONDS or not seen.may_grow:
        return False
    return not group.roster.halt and group.settled and len(group.held) == len(group.roster.members)
