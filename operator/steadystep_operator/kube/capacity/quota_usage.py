"""What is left of each ResourceQuota.

A quota's status and the pods arrive by different watches, and the status goes on counting a pod for a moment after it
has gone. So the pods are counted here as well, and the status adds only what they do not explain.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from steadystep_operator.allocation.snapshot import QuotaLimit
from steadystep_operator.kube.objects.pods import Pod
from steadystep_operator.kube.objects.quotas import Footprint, Quota

LAG_SECONDS = 30  # a status that counts a pod for longer than this after its end is believed

Tally = Counter[Footprint]


@dataclass(frozen=True)
class QuotaUsage:
    quotas: dict[str, list[Quota]] = field(default_factory=dict)  # by namespace
    left: dict[QuotaLimit, int] = field(default_factory=dict)  # to plan with
    admissible: dict[QuotaLimit, int] = field(default_factory=dict)  # what the API server would let in right now

    def charges(self, namespace: str, pod: Footprint) -> dict[QuotaLimit, int]:
        return {key: cost for quota in self.quotas.get(namespace, ()) for key, cost in quota.charges(pod).items()}


@dataclass(frozen=True)
class Departure:
    """A pod that has just gone, and that a quota's status may still count."""

    namespace: str
    footprint: Footprint
    time: float


def count_quota_usage(
    quotas: Iterable[Quota],
    pods: Iterable[Pod],
    expected: Iterable[tuple[str, Footprint]],
    departures: Iterable[Departure],
    now: float,
) -> QuotaUsage:
    """`expected` has the namespace and footprint of each pod that is being created."""
    usage = QuotaUsage()
    for quota in quotas:
        usage.quotas.setdefault(quota.namespace, []).append(quota)
    staying, going = defaultdict[str, Tally](Counter), defaultdict[str, Tally](Counter)
    for pod in pods if usage.quotas else ():
        # Quotas stop counting a pod that is stuck on a dead node. A placeholder goes as soon as its share is needed.
        if pod.footprint and pod.namespace in usage.quotas and (pod.deadline is None or pod.deadline > now):
            (going if pod.placeholder else staying)[pod.namespace][pod.footprint] += 1
    for namespace, footprint in expected:
        staying[namespace][footprint] += 1
    for departure in departures:
        going[departure.namespace][departure.footprint] += 1

    for namespace, own in usage.quotas.items():
        for quota in own:
            counted, excused = _total(quota, staying[namespace]), _total(quota, going[namespace])
            for resource, hard in quota.hard.items():
                limit, used = quota.limit(resource), quota.used.get(resource, 0)
                usage.left[limit] = hard - max(counted[limit], used - excused[limit])
                usage.admissible[limit] = quota.enforced.get(resource, hard) - used
    return usage


def spend(left: dict[QuotaLimit, int], charges: dict[QuotaLimit, int], most: int, least: int) -> int:
    """Take as many pods as there is quota for, up to `most`, or none if that is below `least`."""
    count = min([most, *(left[limit] // cost for limit, cost in charges.items() if cost)])
    if count < max(1, least):
        return 0
    for limit, cost in charges.items():
        left[limit] -= count * cost
    return count


def _total(quota: Quota, tally: Tally) -> Counter[QuotaLimit]:
    total = Counter[QuotaLimit]()
    for footprint, count in tally.items():
        total.update({limit: count * cost for limit, cost in quota.charges(footprint).items()})
    return total
