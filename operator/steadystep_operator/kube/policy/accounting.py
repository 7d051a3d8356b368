"""Takes what a job's pods have done since the last reconcile into what is remembered of the job. Pure."""

from dataclasses import replace

from steadystep_operator.kube.policy.failure_policy import with_failures
from steadystep_operator.kube.policy.faulty_nodes import with_outvoted
from steadystep_operator.kube.policy.joiners import next_turned_away, size_limit
from steadystep_operator.kube.policy.observation import Observation


def accounted(seen: Observation) -> Observation:
    """Comes before the job's demand, so that the allocator never grants a pod that would be turned away."""
    turned_away = next_turned_away(seen)
    internal = with_failures(seen.internal, seen.group, seen.status.step or 0, seen.now)
    internal = replace(with_outvoted(internal, seen.group), turned_away=turned_away)
    return replace(seen, internal=internal, group=replace(seen.group, limit=size_limit(turned_away, seen)))
