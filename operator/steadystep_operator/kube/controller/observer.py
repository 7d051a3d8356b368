"""Gathers what is known of one job: from the cache, from its agents, and from its last attempts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from steadystep_operator.allocation.snapshot import HOST, Forecast
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.coordinator import Coordinator, Replica
from steadystep_operator.coordination.membership import Members
from steadystep_operator.kube.capacity.forecast import Forecaster
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.controller.output_locks import OutputLocks, VolumeClaim
from steadystep_operator.kube.manifests.pod_template import resolve_template
from steadystep_operator.kube.objects.jobs import InternalStatus, ResolvedTemplate, StoredJob
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.priorities import PriorityClass, priority_class
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.accounting import accounted
from steadystep_operator.kube.policy.edits import Digests, digests_of, pending_edits, with_edits
from steadystep_operator.kube.policy.failure_policy import is_misplaced
from steadystep_operator.kube.policy.observation import Observation, PodGroup
from steadystep_operator.kube.policy.strategies import strategy_of

_MAX_REFUSAL_SECONDS = 60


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
        self._cache, self._locks, self._options = cache, locks, options
        self._forecaster = Forecaster()
        self._refusal: _Refusal | None = None
        self._resolved: tuple[int, ResolvedTemplate | Problem, Digests] | None = None

    def claim_to_read(self, job: TrainingJob, now: float) -> str | None:
        known = self.claim and (self.claim.bound or now - self.claim.time < self._options.timeouts.recheck)
        return None if known or not job.spec.wanted_replicas else job.spec.checkpoint.claim_name

    def launched(self, job: TrainingJob, refusal: Problem | None, now: float) -> None:
        wait = min(2 * (self._refusal.wait if self._refusal else self._options.timeouts.recheck), _MAX_REFUSAL_SECONDS)
        self._refusal = _Refusal(refusal, job.metadata.generation, wait, now + wait) if refusal else None

    def observe(self, stored: StoredJob, job: TrainingJob, status: JobStatus, now: float) -> Observation:
        workers = self._cache.workers(stored.ref.uid)
        pods = [self._with_claim_problem(pod) for pod in workers if pod.serial >= stored.internal.first_serial]
        present, digests = self._resolve(job)
        template = present if isinstance(present, ResolvedTemplate) else None
        internal = with_edits(stored.internal, job.spec, digests, template, pods)
        members = self._members(job, pods, internal, now)
        group = PodGroup(job.spec, internal.roster, {pod.name: pod for pod in pods}, members)
        priority, obstacle = self._priority(internal.template, pods)
        if isinstance(present, Problem) and internal.template is None:
            obstacle = present
        obstacle = obstacle or self._unknown_key(internal.template) or self._obstacle(job, group, now)
        obstacle = obstacle or _earlier_pod(workers, internal, now)
        pending = pending_edits(internal, digests)
        return accounted(Observation(job, stored.created, status, internal, group, priority, obstacle, now, pending))

    def forecast(self, seen: Observation) -> Forecast | None:
        nodes = filter(None, (self._cache.node(pod.node) for pod in seen.group.pods.values()))
        gpus = max((node.empty.capacity.get(self._options.gpu_resource, 0) for node in nodes), default=0) // 1000
        return self._forecaster.forecast(seen, most_on_a_node=max(1, gpus // seen.job.spec.workers_per_replica))

    def _resolve(self, job: TrainingJob) -> tuple[ResolvedTemplate | Problem, Digests]:
        if self._resolved is None or self._resolved[0] != job.metadata.generation:
            resolved = resolve_template(job, self._options, strategy_of(job.spec).prepare)
            self._resolved = job.metadata.generation, resolved, digests_of(job.spec)
        return self._resolved[1:]

    def _members(self, job: TrainingJob, pods: list[WorkerPod], internal: InternalStatus, now: float) -> Members:
        node, setback = self._cache.node, internal.setbacks.get
        misplaced = {pod.name for pod in pods if is_misplaced(pod, node(pod.node), setback(pod.node), now)}

        def ask_agents() -> Members:
            replicas = (self._replica(pod, internal.revision, misplaced=pod.name in misplaced) for pod in pods)
            return self.coordinator.observe(replicas, internal.roster)

        return strategy_of(job.spec).members(pods, internal, misplaced, ask_agents)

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

    def _obstacle(self, job: TrainingJob, group: PodGroup, now: float) -> Problem | None:
        refusal = self._refusal
        if not group.wanted:
            self._locks.release(job.metadata.uid)  # if it has begun, its status keeps the folder for it
            return None
        if problem := (self.claim and self.claim.obstacle) or self._locks.acquire(job, now):
            return problem
        if refusal and refusal.generation == job.metadata.generation and now < refusal.until:
            return refusal.problem
        return None

    def _with_claim_problem(self, pod: WorkerPod) -> WorkerPod:
        """No other node would do better for a pod that waits for its claim."""
        if pod.unschedulable_since is None or self.claim is None or self.claim.bound:
            return pod
        detail = pod.problem.message if pod.problem else ""
        message = f"the claim {self.claim.name} is not bound to a volume. {detail}".strip()
        since = None if "unbound" in detail else pod.unschedulable_since
        return replace(pod, problem=Problem(Reason.CLAIM_NOT_BOUND, message), unschedulable_since=since)

    def _replica(self, pod: WorkerPod, revision: int, *, misplaced: bool) -> Replica:
        node, is_stranded = self._cache.node(pod.node), misplaced and pod.endpoint is None and pod.termination is None
        return Replica(
            name=pod.name,
            endpoint=pod.endpoint,
            wanted=not pod.terminating and not is_stranded and pod.revision == revision,
            ended=pod.termination is not None,
            last_report=pod.termination.report if pod.termination else None,
            domain=node.domain(self._options.topology_keys) if node else (),
        )


def _earlier_pod(workers: Iterable[WorkerPod], internal: InternalStatus, now: float) -> Problem | None:
    """One that outlived the job's failure may still be saving the checkpoint that the retry should go on from."""
    for pod in workers:
        if pod.serial < internal.first_serial and not pod.termination and pod.will_free(now):
            return Problem(Reason.AWAITING_ROOM, f"pod {pod.name}, from before the job finished, is still leaving")
    return None
