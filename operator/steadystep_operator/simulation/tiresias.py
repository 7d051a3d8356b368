"""A baseline (Gu et al., NSDI 2019): fixed sizes, first come first served with gaps filled, in two queues."""

from collections import Counter
from collections.abc import Sequence

from steadystep_operator.simulation.job import SimulatedJob
from steadystep_operator.simulation.scenario import Scenario

_DEMOTED_AFTER = 16 * 3600  # GPU-seconds


class Tiresias:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._demoted: list[SimulatedJob] = []

    def schedule(self, jobs: Sequence[SimulatedJob], now: float) -> None:
        first = [job for job in jobs if job.gpu_seconds < _DEMOTED_AFTER]
        self._demoted = [job for job in dict.fromkeys([*self._demoted, *jobs]) if job in jobs and job not in first]
        left, free = (
            self._scenario.gpus,
            Counter(dict.fromkeys(range(self._scenario.nodes), self._scenario.gpus_per_node)),
        )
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
