"""What one job asks of the allocator. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from steadystep_operator.allocation.snapshot import HOST, Constraints, Forecast, Request, Requirement
from steadystep_operator.api.model import Json
from steadystep_operator.kube.objects.devices import as_resources
from steadystep_operator.kube.objects.quotas import Footprint, pod_footprint
from steadystep_operator.kube.objects.resources import host_ports, pod_constraints, pod_needs
from steadystep_operator.kube.policy.faulty_nodes import faulty_nodes
from steadystep_operator.kube.policy.observation import STARVING_SECONDS, Observation
from steadystep_operator.kube.policy.placement.drains import spares_wanted
from steadystep_operator.kube.policy.placement.kueue import admitted_size
from steadystep_operator.kube.policy.placement.refusals import has_other_rules
from steadystep_operator.kube.policy.strategies import strategy_of

UNMOVED_SECONDS = 600  # for which a group is left alone before it may be moved


@dataclass(frozen=True)
class Demand:
    """A request, with what quotas and probes need to know besides."""

    request: Request  # without its charges, which depend on the quotas of the moment
    footprint: Footprint
    needs_proof: bool = False  # that the scheduler would take its pods, before another job gives way
    proven: Mapping[str, int] = field(default_factory=dict)  # pods, by node

    @property
    def is_met(self) -> bool:
        held = len(self.request.held)
        is_well_placed = self.request.constraints.faulty.isdisjoint(self.request.held) and not self.request.spares
        return held == self.request.wanted and not 0 < held < self.request.minimum and is_well_placed


def demand_of(seen: Observation, forecast: Forecast | None) -> Demand:
    internal, group, around = seen.internal, seen.group, seen.surroundings
    template = around.template or internal.template
    held = {pod.name: pod.node for pod in group.kept}
    spec = around.admitted or (template.spec if template else {"containers": []})
    devices, has_choice = as_resources(template.devices if template else {}), has_other_rules(seen)
    limits = (group.wanted, None if seen.may_grow else len(held), admitted_size(seen))
    wanted = min(limit for limit in limits if limit is not None)
    wanted = min(wanted, 1) if any(claim.is_for_one_pod for claim in around.volumes) else wanted
    sizes = strategy_of(group.spec).sizes(group.spec, max(group.wanted, len(held)))
    # With no claim, the state can only move from pod to pod, which takes two.
    can_move = seen.may_grow and (group.pausable or group.wanted > 1)
    faulty = faulty_nodes(internal) if can_move else frozenset()
    staying = {*held, *(pod.name for pod in group.outgoing)}
    leaving = (pod for name, pod in group.pods.items() if name not in staying)
    request = Request(
        key=seen.job.metadata.uid,
        wanted=wanted,
        minimum=group.spec.min_replicas,
        needs={**pod_needs(spec), **host_ports(spec), **devices},
        constraints=replace(_constraints(spec, seen), avoided=frozenset(internal.setbacks), faulty=faulty),
        held=tuple(held.values()),
        releasing=tuple(pod.node for pod in leaving if pod.will_free(seen.now)),
        pausable=group.pausable,
        created=seen.created,
        namespace=seen.job.metadata.namespace,
        priority=seen.priority.value,
        preempts=seen.priority.preempts,
        within=required_domain(seen),
        starving=internal.waiting_since is not None and seen.now >= internal.waiting_since + STARVING_SECONDS,
        movable=sizes is None and _is_left_alone(seen),  # a move takes one replica away at a time
        sizes=sizes,
        forecast=None if seen.admission else forecast,
        suspect=frozenset(internal.turned_away.nodes if internal.turned_away else ()),
        gpu_resource=template.gpu_resource if template else None,
        caps=internal.refusals.caps if internal.refusals else {},
        shares=seen.admission is None,
        spares=spares_wanted(seen),
        wakes_autoscaler=group.spec.placement.wake_autoscaler,
        has_choice=has_choice,
    )
    footprint, proven = pod_footprint(spec, seen.priority.name, devices), internal.proof.pods if internal.proof else {}
    return Demand(request, footprint, has_choice or around.admitted is None, proven)


def required_domain(seen: Observation) -> str | None:
    if any(claim.is_for_one_node for claim in seen.surroundings.volumes):
        return HOST
    return seen.internal.template.within if seen.internal.template else None


def _constraints(spec: Json, seen: Observation) -> Constraints:
    constraints, around = pod_constraints(spec), seen.surroundings
    volumes = [claim.terms for claim in around.volumes if claim.terms]
    if around.volume_nodes:
        volumes.append(((Requirement("metadata.name", "In", around.volume_nodes, on_name=True),),))
    if around.admitted and around.template and seen.admission:  # the dry run was made without Kueue's additions
        more = pod_constraints(around.template.spec)
        required, tolerations = constraints.required + more.required, constraints.tolerations + more.tolerations
        constraints = replace(constraints, required=required, tolerations=tolerations)
    return replace(constraints, volumes=tuple(volumes))


def _is_left_alone(seen: Observation) -> bool:
    group = seen.group
    if seen.now < seen.internal.regrouped_at + UNMOVED_SECONDS or not seen.may_grow:
        return False
    return not group.roster.halt and group.settled and len(group.held) == len(group.roster.members)
