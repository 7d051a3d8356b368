"""Times one pass of the allocator on made-up clusters of several sizes.

python benchmarks/allocation.py
"""

import random
import statistics
import time
from collections import Counter
from dataclasses import replace

from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.snapshot import Constraints, Node, Policy, QuotaLimit, Request, Requirement

GPU = "nvidia.com/gpu"
POLICY = Policy(GPU, ("zone", "rack"))
NAMESPACES, REPEATS = 20, 5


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


def carried_out(nodes, requests, quotas):
    grants = allocate(nodes, requests, quotas, POLICY)
    free, left = {node.name: Counter(node.free) for node in nodes}, Counter(quotas)
    for request in requests:
        for name in grants[request.key].additions:
            free[name].subtract(request.needs)
            left.subtract(request.charges)
    running = [replace(request, held=grants[request.key].additions) for request in requests]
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
    for gpus in (64, 640, 2500, 5000, 10_000):
        empty = made_up(gpus)
        nodes, running, quotas = carried_out(*empty)
        urgent = Request("urgent", gpus // 64, gpus // 64, {GPU: 8000}, namespace="urgent", priority=1000)
        times = [
            milliseconds(*snapshot)
            for snapshot in (empty, (nodes, running, quotas), (nodes, [*running, urgent], quotas))
        ]
        print(f"{gpus:>6} {len(running):>5}", *(f"{ms:>11.1f} ({1000 * ms / gpus:>4.0f})" for ms in times))


if __name__ == "__main__":
    main()
