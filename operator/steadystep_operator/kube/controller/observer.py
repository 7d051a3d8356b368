"""Gathers what is known of one job: from the cache, from its agents, and from its last attempts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from steadystep_operator.allocation.snapshot import HOST, Forecast
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.coordinator import Coordinator, Replica
from steadystep_operator.kube.capacity.forecast import Forecaster
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.controller.output_locks import OutputLocks, VolumeClaim
from steadystep_operator.kube.manifests.pod_template import ResolvedTemplate, resolve_template
from steadystep_operator.kube.objects.jobs import InternalStatus, StoredJob
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.priorities import PriorityClass, priority_class
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.failure_policy import with_endings
from steadystep_operator.kube.policy.observation import (
    Observation,
    as_replica,
    is_turned_down,
    with_blueprint,
    with_setbacks,
)
from steadystep_operator.kube.policy.strategies.recreate import gang_members

_MAX_REFUSAL_WAIT_SECONDS = 60
_CLAIM_RECHECK_SECONDS = 2


@dataclass(frozen=True)
class _Refusal:
    problem: Problem
    generation: int  # of the job: an edit is tried at once
    wait: float
    until: float


class Observer:
    """Holds nothing that a restarted operator would miss."""

    def __init__(self, cache: Cache, locks: OutputLocks, options: OperatorOptions, on_news: Callable[[], None]) -> None:
        self.coordinator = Coordinator(on_news, options.timeouts)
        self.claim: VolumeClaim | None = None
        self._cache = cache
        self._forecaster = Forecaster()
        self._locks = locks
        self._options = options
        self._refusal: _Refusal | None = None
        self._drawn: tuple[int, ResolvedTemplate | Problem] | None = None

    def claim_to_read(self, job: TrainingJob, now: float) -> str | None:
        known = self.claim and (self.claim.bound or now - self.claim.time < _CLAIM_RECHECK_SECONDS)
        return None if known or not job.spec.wanted_replicas else job.spec.checkpoint.claim_name

    def launch_refused(self, job: TrainingJob, problem: Problem, now: float) -> None:
        wait = min(2 * self._refusal.wait, _MAX_REFUSAL_WAIT_SECONDS) if self._refusal else 4
        self._refusal = _Refusal(problem, job.metadata.generation, wait, now + wait)

    def pods_accepted(self) -> None:
        self._refusal = None

    def observe(self, stored: StoredJob, job: TrainingJob, status: JobStatus, now: float) -> Observation:
        pods = [self._with_claim_problem(pod) for pod in self._cache.workers(stored.ref.uid)]
        drawn = self._draw(job)
        internal = with_blueprint(stored.internal, drawn if isinstance(drawn, ResolvedTemplate) else None, pods)
        if job.spec.recreates:
            members = gang_members(pods, internal.roster, lambda pod: self._is_unfit_for_gang(pod, internal, now))
        else:
            members = self.coordinator.observe([self._replica(pod, internal, now) for pod in pods], internal.roster)
        priority, unplaceable = self._priority(internal.template, pods)
        unplaceable = unplaceable or self._unknown_key(internal.template)
        seen = Observation(
            job=job,
            created=stored.created,
            status=status,
            internal=internal,
            pods={pod.name: pod for pod in pods},
            members=members,
            priority=priority,
            obstacle=drawn if isinstance(drawn, Problem) and internal.template is None else unplaceable,
            now=now,
        )
        seen = replace(seen, obstacle=seen.obstacle or self._obstacle(seen))
        return with_setbacks(with_endings(seen))

    def forecast(self, seen: Observation) -> Forecast | None:
        nodes = filter(None, (self._cache.node(pod.node) for pod in seen.pods.values()))
        gpus = max((node.empty.capacity.get(self._options.gpu_resource, 0) for node in nodes), default=0) // 1000
        return self._forecaster.forecast(seen, most_on_a_node=max(1, gpus // seen.job.spec.workers_per_replica))

    def _draw(self, job: TrainingJob) -> ResolvedTemplate | Problem:
        if self._drawn is None or self._drawn[0] != job.metadata.generation:
            self._drawn = job.metadata.generation, resolve_template(job, self._options)
        return self._drawn[1]

    def _priority(
        self, template: ResolvedTemplate | None, pods: list[WorkerPod]
    ) -> tuple[PriorityClass, Problem | None]:
        name = template.spec.get("priorityClassName") if template else None
        if found := priority_class(name, self._cache.priority_classes.values()):
            return found, None
        # Pods keep their priority when its class is deleted, and so does their job.
        kept = PriorityClass(value=max((pod.priority for pod in pods), default=0))
        message = f"spec.template.spec.priorityClassName: there is no PriorityClass {name}"
        return kept, Problem(Reason.PRIORITY_CLASS_NOT_FOUND, message)

    def _unknown_key(self, template: ResolvedTemplate | None) -> Problem | None:
        keys = (*self._options.topology_keys, HOST)
        if template is None or template.within in (None, *keys):
            return None
        message = f"spec.placement.within: {template.within} is none of the operator's topology keys: {', '.join(keys)}"
        return Problem(Reason.UNKNOWN_TOPOLOGY_KEY, message)

    def _obstacle(self, seen: Observation) -> Problem | None:
        job, refusal = seen.job, self._refusal
        if not seen.wanted:
            self._locks.release(job.metadata.uid)  # if it has begun, its status keeps the folder for it
            return None
        if problem := (self.claim and self.claim.obstacle) or self._locks.acquire(job, seen.now):
            return problem
        if refusal and refusal.generation == job.metadata.generation and seen.now < refusal.until:
            return refusal.problem
        return None

    def _with_claim_problem(self, pod: WorkerPod) -> WorkerPod:
        """No other node would do better for a pod that waits for its claim."""
        if pod.unschedulable_since is None or self.claim is None or self.claim.bound:
            return pod
        detail = pod.problem.message if pod.problem else ""
        problem = Problem(
            Reason.CLAIM_NOT_BOUND, f"the claim {self.claim.name} is not bound to a volume. {detail}".strip()
        )
        return replace(
            pod, problem=problem, unschedulable_since=None if "unbound" in detail else pod.unschedulable_since
        )

    def _replica(self, pod: WorkerPod, internal: InternalStatus, now: float) -> Replica:
        node = self._cache.node(pod.node)
        waiting = pod.endpoint is None and pod.termination is None
        domain = node.domain(self._options.topology_keys) if node else ()
        return as_replica(
            pod, internal, domain, misplaced=waiting and (self._is_down(pod, internal) or is_turned_down(pod, now))
        )

    def _is_unfit_for_gang(self, pod: WorkerPod, internal: InternalStatus, now: float) -> bool:
        is_outdated = pod.live and pod.revision != internal.revision
        return is_outdated or self._is_down(pod, internal) or is_turned_down(pod, now)

    def _is_down(self, pod: WorkerPod, internal: InternalStatus) -> bool:
        """A node that has died looks ready for most of a minute, and may have been given this pod meanwhile."""
        node, setback = self._cache.node(pod.node), internal.setbacks.get(pod.node)
        return not (node and node.empty.ready) or (setback is not None and setback.reason == Reason.AGENT_SILENT)
