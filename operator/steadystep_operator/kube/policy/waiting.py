"""Keeps the time that a job spends below its minimum, and the size that was taken from it. Pure."""

from dataclasses import replace

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.policy.observation import Group, Observation

STARVING_SECONDS = 300  # of waiting for its minimum, before nodes are set aside for a job


def with_waiting(seen: Observation, group: Group, grant: Grant) -> InternalStatus:
    """In `group`, the members that the grant takes away are no longer wanted."""
    held, since, waited = len(group.held), seen.internal.waiting_since, seen.internal.waited_seconds
    if group.wanted and seen.may_grow and held + len(grant.additions) < group.spec.min_replicas:
        since = since or seen.now
    elif since:
        since, waited = None, waited + max(0, seen.now - since)

    before = seen.internal.preempted_from
    if grant.cause == "preemption":
        before = max(before or 0, held + len(grant.releases))
    elif before and grant.size >= min(before, group.wanted):
        before = None
    return replace(seen.internal, waiting_since=since, waited_seconds=waited, preempted_from=before)
