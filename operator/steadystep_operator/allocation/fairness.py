"""Fairness among jobs of one priority: first between namespaces, then between each one's jobs, in GPUs."""

import heapq
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from steadystep_operator.allocation.ledger import Job


def poorest_first(
    jobs: Iterable[Job], tenant_gpus: Callable[[int], int], size: Callable[[Job], int], serve: Callable[[Job], bool]
) -> None:
    """Serve the poorest job of the poorest namespace, again and again. A job drops out when `serve` returns False."""
    queues: dict[int, list[tuple[int, int, Job]]] = defaultdict(list)
    for job in jobs:
        heapq.heappush(queues[job.tenant], (size(job) * job.gpus, job.number, job))
    tenants = sorted((tenant_gpus(tenant), queue[0][1], tenant) for tenant, queue in queues.items())
    while tenants:
        tenant = heapq.heappop(tenants)[2]
        queue = queues[tenant]
        job = heapq.heappop(queue)[2]
        if serve(job):
            heapq.heappush(queue, (size(job) * job.gpus, job.number, job))
        if queue:
            heapq.heappush(tenants, (tenant_gpus(tenant), queue[0][1], tenant))


def in_turn(jobs: Iterable[Job], tenant_gpus: Callable[[int], int], start: Callable[[Job], bool]) -> None:
    """Offer waiting jobs a start: the oldest of the poorest namespace, or among equals of the one that has gone longest
    without a start. `start` says whether the job took its namespace's turn.
    """
    queues: dict[int, deque[Job]] = defaultdict(deque)
    for job in jobs:
        queues[job.tenant].append(job)
    tenants = sorted((tenant_gpus(key), own[0].request.last_start, own[0].number, key) for key, own in queues.items())
    now = max((last_start for _, last_start, _, _ in tenants), default=0)
    while tenants:
        _, last_start, _, tenant = heapq.heappop(tenants)
        if start((queue := queues[tenant]).popleft()):
            last_start = now = now + 1
        if queue:
            heapq.heappush(tenants, (tenant_gpus(tenant), last_start, queue[0].number, tenant))


def places_in_queue(jobs: Sequence[Job], tenant_gpus: Sequence[int]) -> dict[Job, int]:
    """From 1: the order in which these waiting jobs would start if room came for one after the other."""
    gpus, places = list(tenant_gpus), dict[Job, int]()

    def start(job: Job) -> bool:
        places[job] = len(places) + 1
        gpus[job.tenant] += job.request.minimum * job.gpus
        return True

    for _, level in groupby(jobs, key=lambda job: job.request.priority):
        in_turn(level, gpus.__getitem__, start)
    return places


def fair_sizes(jobs: Sequence[Job], free_gpus: int) -> dict[Job, int]:
    """What each job would have if any free GPU were as good as any other.

    Only a guide, which lets a job's replicas be placed in one go and so side by side.
    """
    sizes, used = {job: job.size for job in jobs}, defaultdict[int, int](int)
    for job in jobs:
        if 0 < (missing := job.request.minimum - job.size) * job.gpus <= free_gpus:
            sizes[job] += missing
            free_gpus -= missing * job.gpus
        used[job.tenant] += sizes[job] * job.gpus

    def add_a_step(job: Job) -> bool:
        nonlocal free_gpus
        step = job.at_least(sizes[job] + 1) - sizes[job]
        if sizes[job] >= job.request.wanted or step * job.gpus > free_gpus:
            return False
        sizes[job] += step
        used[job.tenant] += step * job.gpus
        free_gpus -= step * job.gpus
        return True

    growing = [job for job in jobs if job.gpus and job.request.minimum <= sizes[job] < job.request.wanted]
    poorest_first(growing if free_gpus > 0 else (), used.__getitem__, sizes.__getitem__, add_a_step)
    return sizes | {job: job.request.wanted for job in jobs if not job.gpus}


def even_shares(total: int, bounds: Sequence[tuple[int, int]]) -> list[int]:
    """Equal shares of the total, each raised to its least and cut to its most."""

    def shares(level: int) -> list[int]:
        return [max(least, min(level, most)) for least, most in bounds]

    return shares(bisect_right(range(1, total + 1), total, key=lambda level: sum(shares(level))))
