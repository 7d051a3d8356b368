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
from steadystep_operator.kube.controller.lookups import Lookups
from steadystep_operator.kube.controller.output_locks import OutputLocks
from steadystep_operator.kube.controller.surroundings import obstacles, surroundings_of, with_claim_problem
from steadystep_operator.kube.manifests.pod_template import resolve_template
from steadystep_operator.kube.objects.jobs import InternalStatus, ResolvedTemplate, StoredJob
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.priorities import PriorityClass, priority_class
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.accounting import accounted
from steadystep_operator.kube.policy.edits import Digests, digests_of, pending_edits, with_edits
from steadystep_operator.kube.policy.failure_policy import is_misplaced
from steadystep_operator.kube.policy.observation import Observation, PodGroup
from steadystep_operator.kube.policy.placement.kueue import admission_of, with_queue
from steadystep_operator.kube.policy.placement.waits import with_reason
from steadystep_operator.kube.policy.strategies import strategy_of

_MAX_REFUSAL_SECONDS = 60
_PARTIAL_SECONDS, _MAX_PARTIAL_SECONDS = 15, 3600


@dataclass(frozen=True)
class _Refusal:
    problem: Problem
    generation: int  # of the job: an edit is tried at once
    wait: float
    until: float


class Observer:
    """Holds nothing that a restarted operator would miss."""

    def __init__(
        self,
        cache: Cache,
        locks: OutputLocks,
        lookups: Lookups,
        options: OperatorOptions,
        on_news: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        self.coordinator, self.lookups = Coordinator(on_news, options.timeouts, on_progress), lookups
        self._cache, self._locks, self._options = cache, locks, options
        self._forecaster = Forecaster()
        self._refusal: _Refusal | None = None
        self._resolved: tuple[object, ResolvedTemplate | Problem, Digests] | None = None

    def launched(self, job: TrainingJob, refusal: Problem | None, now: float, *, made_any: bool = False) -> None:
        """Pods that were made before a refusal may be removed again, so then the waits grow longer."""
        longest = _MAX_PARTIAL_SECONDS if made_any else _MAX_REFUSAL_SECONDS
        wait = self._refusal.wait if self._refusal else self._options.timeouts.recheck
        wait = min(max(4 * wait, _PARTIAL_SECONDS) if made_any else 2 * wait, longest)
        self._refusal = _Refusal(refusal, job.metadata.generation, wait, now + wait) if refusal else None
        if refusal:
            self.lookups.forget_dry_run()

    def observe(
        self, stored: StoredJob, job: TrainingJob, status: JobStatus, now: float, changed_at: float
    ) -> Observation:
        workers, lookups = self._cache.workers(stored.ref.uid), self.lookups
        pods = [
            with_reason(
                with_claim_problem(pod, lookups, stored.internal.template), lookups.value("events", pod.uid) or "", now
            )
            for pod in workers
            if pod.serial >= stored.internal.first_serial
        ]
        present, digests = self._resolve(job, has_begun=stored.internal.next_serial > 0)
        template = present if isinstance(present, ResolvedTemplate) else None
        internal = with_queue(with_edits(stored.internal, job.spec, digests, template, pods), job, pods)
        nodes = ((pod, self._cache.node(pod.node)) for pod in pods if pod.live and pod.is_bound)
        draining = frozenset(pod.name for pod, node in nodes if node and node.is_draining)
        admission = admission_of(job, internal, self._cache.workloads_of(stored.ref), pods, draining)
        evicted = admission.evicted if admission else frozenset()
        members = self._members(job, pods, internal, evicted, now)
        group = PodGroup(job.spec, internal.roster, {pod.name: pod for pod in pods}, members, None, draining, evicted)
        priority, obstacle = self._priority(internal.template, pods)
        if isinstance(present, Problem) and internal.template is None:
            obstacle = present
        pending = pending_edits(internal, digests)
        seen = Observation(
            job, stored.created, status, internal, group, priority, None, now, pending, admission=admission
        )
        around = surroundings_of(seen, self._cache, lookups, self._options.gpu_resource)
        seen = replace(seen, surroundings=replace(around, changed_at=changed_at))
        obstacle = obstacle or self._unknown_key(internal.template) or self._obstacle(seen)
        return accounted(replace(seen, obstacle=obstacle or _earlier_pod(workers, internal, now)))

    def forecast(self, seen: Observation) -> Forecast | None:
        nodes = filter(None, (self._cache.node(pod.node) for pod in seen.group.pods.values()))
        resource = (seen.internal.template and seen.internal.template.gpu_resource) or self._options.gpu_resource
        gpus = max((node.empty.capacity.get(resource, 0) for node in nodes), default=0) // 1000
        return self._forecaster.forecast(seen, most_on_a_node=max(1, gpus // seen.job.spec.workers_per_replica))

    def _resolve(self, job: TrainingJob, *, has_begun: bool) -> tuple[ResolvedTemplate | Problem, Digests]:
        known = job.metadata.generation, self.lookups.claims(job)
        if self._resolved is None or self._resolved[0] != known:
            resolved = resolve_template(
                job, self._options, strategy_of(job.spec).prepare, known[1], has_begun=has_begun
            )
            self._resolved = known, resolved, digests_of(job.spec)
        return self._resolved[1:]

    def _members(
        self, job: TrainingJob, pods: list[WorkerPod], internal: InternalStatus, evicted: frozenset[str], now: float
    ) -> Members:
        node, setback = self._cache.node, internal.setbacks.get
        misplaced = {pod.name for pod in pods if is_misplaced(pod, node(pod.node), setback(pod.node), now)}

        def ask_agents() -> Members:
            replicas = (self._replica(pod, internal.revision, misplaced=pod.name in misplaced) for pod in pods)
            replicas = (replace(one, wanted=False) if one.name in evicted else one for one in replicas)
            return self.coordinator.observe(replicas, internal.roster)

        return strategy_of(job.spec).members(pods, internal, misplaced | evicted, ask_agents)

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
        job, now, refusal = seen.job, seen.now, self._refusal
        if not seen.group.wanted:
            self._locks.release(job.metadata.uid)  # if it has begun, its status keeps the folder for it
            return None
        if problem := next(obstacles(seen, self._cache, self.lookups), None) or self._locks.acquire(job, now):
            return problem
        if refusal and refusal.generation == job.metadata.generation and now < refusal.until:
            return refusal.problem
        return None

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
