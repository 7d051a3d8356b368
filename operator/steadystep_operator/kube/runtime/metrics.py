"""Prometheus metrics. Those of jobs are read off their statuses at each scrape, so a deleted job's simply end."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from steadystep.contract.settings import CheckpointPolicy
from steadystep_operator.api.reasons import Reason
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.status import JobPhase, JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.capacity.allocation_loop import GpuTotals
from steadystep_operator.kube.objects.jobs import ResolvedTemplate, StoredJob
from steadystep_operator.kube.policy.strategies import strategy_of


@dataclass(frozen=True)
class _Job:
    spec: TrainingJobSpec
    status: JobStatus
    template: ResolvedTemplate | None

    @property
    def checkpoint(self) -> CheckpointPolicy | None:
        """The one in force: an edit waits for a pause. None if saving is left to the script."""
        in_force = self.template.checkpoint if self.template else self.spec.checkpoint_policy()
        return in_force if strategy_of(self.spec).reports_progress else None


Statuses = Callable[[], Iterable[tuple[StoredJob, JobStatus]]]
_Figure = tuple[str, str, Callable[[_Job], float | None]]

_LABELS = ["namespace", "trainingjob"]
_USUAL_CAUSES = ("scale", "drain", "failure", "preemption", "move")
_GAUGES: tuple[_Figure, ...] = (
    ("replicas", "Pods in the group that trains.", lambda job: job.status.replicas or 0),
    ("desired_replicas", "Pods wanted.", lambda job: job.spec.wanted_replicas),
    ("world_size", "Worker processes in the group that trains.", lambda job: job.status.world_size or 0),
    ("step", "The last finished step.", lambda job: job.status.step or 0),
    ("total_steps", "The length of the run.", lambda job: job.status.total_steps),
    ("learning_rate", "The rate that the last step used.", lambda job: job.status.learning_rate),
    ("loss", "The loss of the last step.", lambda job: job.status.loss),
    ("grad_norm", "The norm of the last step's gradient, before clipping.", lambda job: job.status.grad_norm),
    (
        "global_batch_size",
        "Samples in one step.",
        lambda job: job.status.global_batch_size or job.spec.batch.global_size,
    ),
    ("micro_batch_size", "The largest micro-batch of any worker.", lambda job: job.status.micro_batch_size),
    (
        "accumulation_steps",
        "A worker's most micro-batches in a step.",
        lambda job: job.status.accumulation_steps,
    ),
    ("noise_scale", "The gradient noise scale, in samples.", lambda job: job.status.noise_scale),
    ("remaining_seconds", "The time left at the present size.", lambda job: job.status.seconds_left),
    (
        "schedule_drift",
        "1 once training has left the plan.",
        lambda job: bool(job.status.condition(Reason.SCHEDULE_DRIFT)),
    ),
    ("last_checkpoint_step", "The step of the newest checkpoint.", lambda job: job.status.last_checkpoint),
    (
        "resize_pause_seconds",
        "The pause of the last resize, with one ordinary step in it and without the loop's body.",
        lambda job: job.status.resizes[-1].pause_seconds if job.status.resizes else None,
    ),
    (
        "checkpoint_interval_steps",
        "Steps between checkpoints, if they go by steps.",
        lambda job: job.checkpoint.every_steps if job.checkpoint else None,
    ),
    (
        "checkpoint_interval_seconds",
        "Time between checkpoints, if they go by time.",
        lambda job: job.checkpoint.every_seconds if job.checkpoint else None,
    ),
)
_BY_NAME: tuple[tuple[str, str, Callable[[JobStatus], dict[str, float] | None]], ...] = (
    ("metric", "What came with the last step's loss.", lambda status: status.metrics),
    ("evaluation", "What the script has last evaluated.", lambda status: status.evaluation),
)
_COUNTERS: tuple[_Figure, ...] = (
    ("samples", "Samples trained on.", lambda job: job.status.samples or 0),
    ("failures", "Failures of the script.", lambda job: job.status.failures or 0),
    ("non_finite_steps", "Steps skipped for a NaN or an infinity.", lambda job: job.status.non_finite_steps or 0),
)


@dataclass(eq=False)
class _JobCollector(Collector):
    statuses: Statuses
    gpus: Callable[[], GpuTotals | None]

    def collect(self) -> Iterator[Metric]:
        # Of a job that was deleted and made again, the cache can hold both for a moment.
        newest = {(stored.ref.namespace, stored.ref.name): (stored, status) for stored, status in self.statuses()}
        jobs = {
            labels: _Job(stored.job.spec, status, stored.internal.template)
            for labels, (stored, status) in newest.items()
            if isinstance(stored.job, TrainingJob)
        }
        for kind, figures in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning, read in figures:
                family = kind(f"steadystep_job_{name}", meaning, labels=_LABELS)
                for labels, job in jobs.items():
                    if (value := read(job)) is not None:
                        family.add_metric(labels, value)
                yield family
        for name, meaning, read_all in _BY_NAME:
            named = GaugeMetricFamily(f"steadystep_job_{name}", meaning, labels=[*_LABELS, "name"])
            for labels, job in jobs.items():
                for key, value in (read_all(job.status) or {}).items():
                    named.add_metric([*labels, key], value)
            yield named

        resizes = CounterMetricFamily("steadystep_job_resizes", "Resizes, by cause.", labels=[*_LABELS, "cause"])
        phases = GaugeMetricFamily("steadystep_job_phase", "1 for the job's phase, else 0.", labels=[*_LABELS, "phase"])
        for labels, job in jobs.items():
            # From 0, so that increase() sees the first one.
            for cause, count in {**dict.fromkeys(_USUAL_CAUSES, 0), **job.status.resize_counts}.items():
                resizes.add_metric([*labels, cause], count)
            for phase in get_args(JobPhase):
                phases.add_metric([*labels, phase], phase == (job.status.phase or "Pending"))
        yield from (resizes, phases)
        if gpus := self.gpus():
            yield from self._sharing([stored for stored, _ in newest.values()], gpus, time.time())

    def _sharing(self, jobs: list[StoredJob], gpus: GpuTotals, now: float) -> Iterator[Metric]:
        waited = CounterMetricFamily(
            "steadystep_job_waiting_seconds", "Time spent without room for minReplicas.", labels=_LABELS
        )
        waits = []
        for stored in jobs:
            labels = stored.ref.namespace, stored.ref.name
            since = None if stored.finished else stored.internal.waiting_since
            waits += [max(0, now - since)] if since else []
            waited.add_metric(labels, stored.internal.waited_seconds + (waits[-1] if since else 0))
        yield waited
        for name, meaning, value in (
            ("gpus_free", "GPUs that no pod holds, on nodes that are ready and not cordoned.", gpus.free),
            ("gpus_held", "GPUs in the pods of unfinished jobs.", gpus.held),
            ("gpus_wanted", "GPUs that those jobs would hold if there were room.", gpus.wanted),
            ("jobs_waiting", "Jobs without room for minReplicas.", len(waits)),
            ("longest_wait_seconds", "How long the first of them has been waiting.", max(waits, default=0)),
        ):
            yield GaugeMetricFamily(f"steadystep_cluster_{name}", meaning, value=value)


class Reading(Collector):
    """Every metric at one moment, which another thread can safely encode."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._families = list(registry.collect())

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    def __init__(
        self,
        statuses: Statuses,
        gpus: Callable[[], GpuTotals | None],
        queue_depth: Callable[[], int],
        is_leading: Callable[[], bool],
    ) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_JobCollector(statuses, gpus))
        ProcessCollector(registry=registry)
        for name, meaning, read in (
            ("queue_depth", "Jobs that await a reconcile.", queue_depth),
            ("leader", "1 if this replica acts on jobs.", is_leading),
        ):
            Gauge(f"steadystep_operator_{name}", meaning, registry=registry).set_function(read)
        self.reconcile_seconds = Histogram(
            "steadystep_operator_reconcile_duration_seconds",
            "The time of one reconcile of one job.",
            buckets=(0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 30),
            registry=registry,
        )
        errors = Counter("steadystep_operator_errors", "Failures, by what failed.", ["activity"], registry=registry)
        self.reconcile_errors = errors.labels("reconcile")
        self.list_errors = errors.labels("list")
