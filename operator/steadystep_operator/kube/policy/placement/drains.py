"""Lets a drain take a job's pods without stopping it, and never holds one up for long. Pure."""

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.kube.manifests.budget import Budget
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.policy.observation import Observation, PodGroup

_LONGEST_BLOCK_SECONDS = 300
_KUEUE_SECONDS = 10  # for it to admit a spare


def draining_since(seen: Observation) -> float | None:
    """Since when the job has had a pod that must move, and none that it could do without."""
    group = seen.group
    is_blocking = group.draining and len(_training(group)) <= group.spec.min_replicas and not group.spec.recreates
    return (seen.internal.draining_since or seen.now) if is_blocking else None


def drain_deadlines(seen: Observation) -> list[float]:
    since = seen.internal.draining_since
    return [since + _KUEUE_SECONDS, since + _LONGEST_BLOCK_SECONDS] if since else []


def spares_wanted(seen: Observation) -> int:
    """A job that wants more than its minimum needs none: it can lose a pod, or else has found no room already."""
    group, since = seen.group, seen.internal.draining_since
    if since is None or seen.now >= since + _LONGEST_BLOCK_SECONDS or group.wanted > group.spec.min_replicas:
        return 0
    if not seen.may_grow or seen.internal.turned_away or group.roster.halt:
        return 0
    return len(group.draining.intersection(_training(group), (pod.name for pod in group.kept)))


def budget(seen: Observation, grant: Grant, launches: tuple[Launch, ...]) -> Budget | None:
    """None if the job needs none: under Recreate any loss replaces all pods."""
    group, since, training = seen.group, seen.internal.draining_since, _training(seen.group)
    if group.spec.recreates or not (launches or group.held):
        return None
    joiners = [pod for pod in group.held if pod.name not in training] if training else []
    serials = (*(pod.serial for pod in joiners), *(launch.serial for launch in launches if training))
    is_coming = serials or (training and grant.size > len(training))
    if since is None:
        return Budget(group.spec.min_replicas, serials)
    longest = _LONGEST_BLOCK_SECONDS if is_coming else _KUEUE_SECONDS if seen.admission else 0
    given_up = len(group.draining) if seen.now >= since + longest else 0
    return Budget(max(0, group.spec.min_replicas - given_up), serials)


def _training(group: PodGroup) -> list[str]:
    return [member.name for member in group.seated if member.willing and member.holds_state]
