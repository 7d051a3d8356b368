"""A job's Workloads: one for its minimum, and one for each further replica, which Kueue can take back alone. Pure.

No pod belongs to one Workload. Those of one placement are counted together, so any pod can give way for any of them.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.names import QUEUE_LABEL
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.names import digest, unique_name
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.workloads import Workload
from steadystep_operator.kube.policy.observation import Admission, Observation

_MOST_WAITING = 64  # of one job's Workloads at a time
_GANG = "min"


@dataclass(frozen=True)
class WorkloadChanges:
    create: Mapping[str, int] = field(default_factory=dict)  # replicas, by name
    delete: Sequence[Workload] = ()
    requeue: Sequence[Workload] = ()  # evicted, and their pods have gone
    ready: Sequence[Workload] = ()  # their pods run


def with_queue(internal: InternalStatus, job: TrainingJob, pods: Sequence[WorkerPod]) -> InternalStatus:
    """A label that is added or changed while the job has pods takes effect after a pause."""
    label = (job.metadata.labels or {}).get(QUEUE_LABEL) or None
    return internal if label == internal.queue or any(pod.live for pod in pods) else replace(internal, queue=label)


def admission_of(
    job: TrainingJob,
    internal: InternalStatus,
    workloads: Sequence[Workload],
    pods: Sequence[WorkerPod],
    draining: Collection[str],
) -> Admission | None:
    if internal.queue is None:
        return None
    described = [internal.first_serial, internal.queue, internal.template and internal.template.spec]
    prefix = f"{unique_name(job)}-{digest(described)}-"
    own = sorted((one for one in workloads if one.name.startswith(prefix)), key=lambda one: (len(one.name), one.name))
    live, gangs = [pod for pod in pods if pod.live], [one for one in own if one.name.startswith(prefix + _GANG)]
    # An admitted one cannot be edited, so it serves for as long as there are pods, whatever minReplicas is by then.
    gang = next((one for one in gangs if one.is_admitted and live), None)
    gang = gang or next((one for one in gangs if one.replicas == job.spec.min_replicas), None)
    extras = [one for one in own if one not in gangs and one.is_admitted and not one.has_topology]
    admitted = [gang, *extras] if gang and gang.is_admitted and not gang.has_topology else []

    left, evicted, roster = _replicas(admitted), set(), internal.roster
    for pod in sorted(live, key=lambda pod: (pod.name not in roster.members, pod.name in draining)):
        left[pod.admission] -= 1
        if left[pod.admission] < 0:
            evicted.add(pod.name)
    unfilled = (one for one in admitted if left[one.placement] > 0 and not job.spec.recreates)
    return Admission(workloads, prefix, gang, next(unfilled, admitted[0] if admitted else None), frozenset(evicted))


def admitted_size(seen: Observation) -> int | None:
    """The most pods that the job may have with its present ones and those of one placement. None is any."""
    if seen.admission is None:
        return None
    if (following := seen.admission.next) is None:
        return 0
    others = sum(pod.admission != following.placement for pod in seen.group.kept)
    return others + _replicas(_admitted(seen.admission))[following.placement]


def within_admission(seen: Observation, grant: Grant) -> Grant:
    """A pod that is leaving still counts against Kueue's quota."""
    if seen.admission is None or seen.admission.next is None:
        return grant
    free = max(0, (_replicas(_admitted(seen.admission)) - _in_use(seen))[seen.admission.next.placement])
    return replace(grant, additions=grant.additions[:free], spares=grant.spares[:free])


def queue_problem(seen: Observation) -> Problem | None:
    admission, size = seen.admission, admitted_size(seen)
    if admission is None or size is None or size >= seen.group.wanted:
        return None
    own = [one for one in admission.workloads if one.name.startswith(admission.prefix)]
    if placed := next((one for one in own if one.has_topology), None):
        message = f"the Workload {placed.name} has a topologyAssignment, which Steadystep cannot follow"
        return Problem(Reason.KUEUE_UNUSABLE, f"{message}; use a ResourceFlavor with no topologyName")
    waiting = next((one for one in (admission.gang, *own) if one and not one.is_admitted), None)
    words = (waiting.waits_for or (waiting.eviction.message if waiting.eviction else "")) if waiting else ""
    count = f"Kueue has admitted {size} of {seen.group.wanted} replicas in the queue {seen.internal.queue}"
    return Problem(Reason.QUEUED, f"{count}: {words}" if words else count)


def workload_changes(seen: Observation, workloads: Sequence[Workload], spares: int) -> WorkloadChanges:
    """`spares` are wanted beyond the job's size."""
    admission, group = seen.admission, seen.group
    wanted = group.wanted + spares if admission and seen.internal.template else 0
    gang, prefix = (admission.gang, admission.prefix) if admission and wanted else (None, None)
    extras = [
        one for one in workloads if prefix and one.name.startswith(prefix) and _GANG not in one.name[len(prefix) :]
    ]
    count = max(0, wanted - gang.replicas) if gang and gang.is_admitted else 0
    unused, delete = _replicas([one for one in workloads if one.is_reserved]), []
    unused.subtract(_in_use(seen))

    def lets_go(one: Workload) -> bool:
        if one.is_reserved and min(unused[one.placement], unused.total()) < one.replicas:
            return False
        unused[one.placement] -= one.replicas * one.is_reserved
        return True

    for one in sorted(workloads, key=lambda one: (not one.is_admitted, len(one.name), one.name), reverse=True):
        is_surplus = len(extras) > count if one in extras else one != gang
        if is_surplus and lets_go(one):
            delete.append(one)
            extras = [other for other in extras if other != one]
    requeue = [one for one in workloads if one not in delete and one.eviction and one.is_reserved and lets_go(one)]

    names, waiting = {one.name for one in workloads}, sum(not one.is_admitted for one in extras)
    free_names = (name for number in itertools.count(1) if (name := f"{prefix}{number}") not in names)
    create = dict.fromkeys(itertools.islice(free_names, max(0, min(count - len(extras), _MOST_WAITING - waiting))), 1)
    if prefix and gang is None and seen.may_grow:
        create = {f"{prefix}{_GANG}{group.spec.min_replicas}": group.spec.min_replicas}

    running, ready = Counter(pod.admission for pod in group.pods.values() if pod.live and pod.endpoint), []
    for one in _admitted(admission) if admission else ():
        running[one.placement] -= one.replicas
        if running[one.placement] >= 0 and "PodsReady" not in one.holds and one not in delete:
            ready.append(one)
    return WorkloadChanges(create, delete, requeue, ready)


def _admitted(admission: Admission) -> list[Workload]:
    """The gang first."""
    if admission.next is None or admission.gang is None:
        return []
    own = (one for one in admission.workloads if one.name.startswith(admission.prefix) and one.is_admitted)
    return [
        admission.gang,
        *(one for one in own if not (one.has_topology or _GANG in one.name[len(admission.prefix) :])),
    ]


def _replicas(workloads: Sequence[Workload]) -> Counter[str]:
    return sum((Counter({one.placement: one.replicas}) for one in workloads), Counter[str]())


def _in_use(seen: Observation) -> Counter[str]:
    return Counter(pod.admission for pod in seen.group.pods.values() if pod.admission and pod.will_free(seen.now))
