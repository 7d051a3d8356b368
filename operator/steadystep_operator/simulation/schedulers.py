"""The schedulers that can be simulated: the operator's allocator, and a baseline."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from steadystep.contract.goodput.batch_size import gain
from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.goodput.speeds import speeds
from steadystep_operator.allocation.snapshot import AllocatorConfig, Forecast, Node, Request
from steadystep_operator.simulation.job import SimulatedJob
from steadystep_operator.simulation.scenario import PolicyName, Scenario

_GPU = AllocatorConfig().gpu_resource
_MOST_ALLOCATIONS = 4
_DEMOTED_AFTER = 16 * 3600  # GPU-seconds


class Tiresias:
    """Gu et al., NSDI 2019: fixed sizes, first come first served with gaps filled, in two queues."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._demoted: list[SimulatedJob] = []

    def schedule(self, jobs: Sequence[SimulatedJob], now: float) -> None:
        first = [job for job in jobs if job.gpu_seconds < _DEMOTED_AFTER]
        self._demoted = [job for job in dict.fromkeys([*self._demoted, *jobs]) if job in jobs and job not in first]
        left = self._scenario.gpus
        free = Counter(dict.fromkeys(range(self._scenario.nodes), self._scenario.gpus_per_node))
        starting = []
        for job in (*first, *self._demoted):
            if job.submission.gpus > left:
                job.place([])
                continue
            left -= job.submission.gpus
            free.subtract(job.nodes)
            starting += [] if job.nodes else [job]
        for job in starting:
            nodes: list[int] = []
            while missing := job.submission.gpus - len(nodes):
                [(emptiest, room)] = free.most_common(1)
                nodes += [emptiest] * min(room, missing)
                free[emptiest] -= min(room, missing)
            job.place(nodes)


class AllocatorScheduler:
    """Asks the operator's allocator, on a snapshot made of what the jobs have reported."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._names = [f"{number:06}" for number in range(scenario.nodes)]
        self._speeds = lru_cache(maxsize=1024)(speeds)

    def schedule(self, jobs: Sequence[SimulatedJob], now: float) -> None:
        # Room that one job gives up is handed on in the next allocation, which the operator makes as the pods go.
        for _ in range(_MOST_ALLOCATIONS):
            used = Counter(node for job in jobs for node in job.nodes)
            nodes = [
                Node(name, {_GPU: 1000 * (self._scenario.gpus_per_node - used[number])})
                for number, name in enumerate(self._names)
            ]
            grants = allocate(nodes, [self._request(job, now) for job in jobs])
            for job in jobs:
                if (grant := grants[job.submission.name]).releases or grant.additions:
                    kept = Counter(job.nodes) - Counter(map(int, grant.releases))
                    job.place([*kept.elements(), *map(int, grant.additions)])
            if all(len(job.nodes) == grants[job.submission.name].size for job in jobs):
                return

    def _request(self, job: SimulatedJob, now: float) -> Request:
        """A replica is one GPU. A job starts with one, and may have twice the most that it has reported from."""
        fed = job.limits.largest // job.limits.smallest_micro
        wanted = max(
            1, min(2 * job.report.most_workers, fed, job.submission.application.most_gpus, self._scenario.gpus)
        )
        return Request(
            job.submission.name,
            wanted,
            minimum=1,
            needs={_GPU: 1000},
            held=tuple(self._names[node] for node in job.nodes),
            created=job.submission.time,
            forecast=self._forecast(job, wanted, now) if self._scenario.policy is PolicyName.GOODPUT else None,
        )

    def _forecast(self, job: SimulatedJob, wanted: int, now: float) -> Forecast | None:
        scenario, report = self._scenario, job.report
        if report.model is None:
            return None
        noise_scale = 0 if job.fixed_batch else report.noise_scale
        # The profiles count progress at their least batch, and a job with a fixed batch counts its own steps.
        each_step = gain(report.noise_scale, job.submission.application.limits.base, job.limits.base)
        return Forecast(
            self._speeds(
                report.model, job.limits, noise_scale, most_replicas=wanted, most_on_a_node=scenario.gpus_per_node
            ),
            steps_left=report.progress_left / each_step,
            resize_seconds=scenario.resize_seconds - max(0.0, job.paused_until - now),
            start_seconds=scenario.joining_seconds,
        )
