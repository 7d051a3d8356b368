"""Times one pass of the allocator on made-up clusters of several sizes.

python benchmarks/allocation.py
"""

import random
import statistics
import time
from collections import Counter
from dataclasses import replace

from steadystep.contract.goodput.batch_size import BatchLimits
from steadystep.contract.goodput.fitting import fit
from steadystep.contract.goodput.steptime import Timing, Timings
from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.goodput.speeds import speeds
from steadystep_operator.allocation.snapshot import (
    AllocatorConfig,
    Constraints,
    Forecast,
    Node,
    QuotaLimit,
    Request,
    Requirement,
)

GPU = "nvidia.com/gpu"
POLICY = AllocatorConfig(GPU, ("zone", "rack"))
NAMESPACES, REPEATS, PASSES_TO_SETTLE = 20, 5, 8
SIZES = (64, 640, 2500, 5000, 10_000)


def made_up(gpus):
    """Nodes of 8 GPUs, and a job for every ten GPUs. Together the jobs want about twice what there is."""
    draw = random.Random(gpus)
    whole = {GPU: 8000, "cpu": 96_000, "memory": 1024 * 2**30 * 1000, "pods": 110_000}
    nodes = [
        Node(f"n{n}", whole, {"zone": f"z{n % 3}", "rack": f"r{n // 48}", "product": f"p{n % 2}"}, capacity=whole)
        for n in range(gpus // 8)
    ]
    quotas = {QuotaLimit(f"team-{n}", "gpus", GPU): max(16, gpus // 12) * 1000 for n in range(NAMESPACES)}
    return nodes, [made_up_job(draw, number) for number in range(gpus // 10)], quotas


def made_up_job(draw, number):
    each, namespace = draw.choice([1, 1, 1, 2, 4, 8]), f"team-{draw.randrange(NAMESPACES)}"
    wanted = max(1, draw.choice([2, 4, 8, 16, 32, 64]) // each)
    product = [Requirement("product", "In", (draw.choice(["p0", "p1"]),))] if draw.random() < 0.3 else []
    return Request(
        f"job-{number}",
        wanted,
        minimum=max(1, wanted // 4),
        needs={GPU: each * 1000, "cpu": each * draw.randint(2, 12) * 1000, "memory": each * 2**36 * 1000, "pods": 1000},
        constraints=Constraints(required=tuple(product)),
        created=number,
        namespace=namespace,
        priority=draw.choice([0, 0, 0, 0, 10, 100]),
        within="zone" if draw.random() < 0.2 else None,
        charges={QuotaLimit(namespace, "gpus", GPU): each * 1000},
        starving=True,
        movable=True,
    )


def made_up_timings(draw):
    each, near, far = draw.uniform(0.001, 0.02), draw.uniform(0, 0.1), draw.uniform(0.05, 2)
    return Timings().merged(
        Timing(
            workers=workers,
            nodes=1 + workers // 16,
            micro_batch_size=micro,
            pass_seconds=(0.02 + each * micro) * draw.uniform(0.95, 1.05),
            sync_seconds=(far if workers >= 16 else near) * draw.uniform(0.8, 1.2),
        )
        for workers in (2, 4, 16, 32)
        for micro in (8, 16, 32, 64)
    )


def with_forecasts(requests):
    """And the milliseconds that it took to fit and forecast them all."""
    draw, reported = random.Random(len(requests)), []
    timings, started = [made_up_timings(draw) for _ in requests], time.perf_counter()
    for request, seen in zip(requests, timings, strict=True):
        each, limits = request.needs[GPU] // 1000, BatchLimits(256, draw.choice([256, 8192]), 64)
        noise_scale = 10 ** draw.uniform(2, 4)
        curves = speeds(
            fit(seen),
            limits,
            noise_scale,
            most_replicas=request.wanted,
            workers_per_replica=each,
            most_on_a_node=8 // each,
        )
        reported.append(replace(request, forecast=Forecast(curves, 10 ** draw.uniform(3, 6), 2, 30)))
    return reported, 1000 * (time.perf_counter() - started)


def carried_out(nodes, requests, quotas):
    grants = allocate(nodes, requests, quotas, POLICY)
    free, left = {node.name: Counter(node.free) for node in nodes}, Counter(quotas)
    running = []
    for request in requests:
        grant = grants[request.key]
        for name in grant.additions:
            free[name].subtract(request.needs)
            left.subtract(request.charges)
        for name in grant.releases:
            free[name].update(request.needs)
            left.update(request.charges)
        kept = Counter(request.held) - Counter(grant.releases)
        running.append(replace(request, held=(*kept.elements(), *grant.additions)))
    return [replace(node, free=free[node.name]) for node in nodes], running, left


def milliseconds(nodes, requests, quotas):
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        allocate(nodes, requests, quotas, POLICY)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def main():
    print(f"Median of {REPEATS} passes, in ms (and in µs for each GPU)")
    print(f"{'GPUs':>6} {'jobs':>5} {'all jobs arrive':>18} {'at rest':>18} {'an urgent job':>18}")
    for gpus in SIZES:
        empty = made_up(gpus)
        nodes, running, quotas = carried_out(*empty)
        urgent = Request("urgent", gpus // 64, gpus // 64, {GPU: 8000}, namespace="urgent", priority=1000)
        times = [
            milliseconds(*snapshot)
            for snapshot in (empty, (nodes, running, quotas), (nodes, [*running, urgent], quotas))
        ]
        print(f"{gpus:>6} {len(running):>5}", *(f"{ms:>11.1f} ({1000 * ms / gpus:>4.0f})" for ms in times))
    print("With a forecast and a minimum of 1 for every job. Fitting them all is not part of a pass")
    titles = ("all report at once", "at rest", "a job arrives", "in one namespace", "fit and forecast")
    print(f"{'GPUs':>6} {'jobs':>5}", *(f"{title:>18}" for title in titles))
    for gpus in SIZES:
        nodes, requests, quotas = made_up(gpus)
        nodes, running, quotas = carried_out(nodes, [replace(one, minimum=1) for one in requests], quotas)
        reported, fitting = with_forecasts(running)
        first = settled = nodes, reported, quotas
        for _ in range(PASSES_TO_SETTLE):
            settled = carried_out(*settled)
        arrival = Request("new", 16, 4, {GPU: 1000}, created=gpus, namespace=reported[0].namespace)
        crowded = nodes, [replace(one, namespace="all", priority=0, charges={}) for one in reported], {}
        snapshots = (first, settled, (settled[0], [*settled[1], arrival], settled[2]), crowded)
        times = [*(milliseconds(*snapshot) for snapshot in snapshots), fitting]
        print(f"{gpus:>6} {len(running):>5}", *(f"{ms:>11.1f} ({1000 * ms / gpus:>4.0f})" for ms in times))


if __name__ == "__main__":
    main()
