"""Each worker's peak memory, and the times of the steps. PLAIN names one of torch's own ways, in place of ours."""

import json
import os
import resource
import time
from itertools import pairwise
from pathlib import Path

import problem
import torch
import torch.distributed as dist

rank, world_size, results = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(os.environ["RESULTS"])
STEPS = int(os.environ["STEPS"])
model, optimizer, dataset = problem.build()


def our_steps():
    import steadystep

    return steadystep.Run(model, optimizer, dataset, loader_workers=0).train(problem.loss_fn)


def plain_steps(kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo", f"file://{results}.store", rank=rank, world_size=world_size)
    if kind == "FSDP2":
        optimizer.param_groups.clear()  # or it would keep the whole parameters alive
        for unit in (*model.blocks, model):
            wrapped = fully_shard(unit)
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if kind == "ZeroRedundancyOptimizer":
        own = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4)
    else:
        own = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(STEPS):
        problem.loss_fn(wrapped, dataset[2 * (step * world_size + rank) :][:2]).backward()
        own.step()
        own.zero_grad()
        yield step


times = []
for _ in plain_steps(os.environ["PLAIN"]) if "PLAIN" in os.environ else our_steps():
    times.append(time.perf_counter())
    if len(times) == STEPS - 1:  # the last step's vote comes after all have written
        Path(f"{results}.{rank}").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
if rank == 0:
    peaks = [int(Path(f"{results}.{other}").read_text()) for other in range(world_size)]
    results.write_text(
        json.dumps({"peaks": peaks, "steps": [later - earlier for earlier, later in pairwise(times[1:])]})
    )
