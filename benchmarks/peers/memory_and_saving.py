"""A worker's peak memory, and the time for which checkpoints hold it up. With PLAIN set, plain DDP's memory."""

import copy
import json
import os
import resource
import time
from pathlib import Path

import problem
import torch
import torch.distributed as dist

rank, world_size, results = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(os.environ["RESULTS"])
model, optimizer, dataset = problem.build()
figures = {"blocked": [], "copy": []}


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if os.environ.get("PLAIN"):
    dist.init_process_group("gloo", f"file://{results}.store", rank=rank, world_size=world_size)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(19):
        problem.loss_fn(wrapped, problem.share_of(dataset, step, rank, world_size)).backward()
        optimizer.step()
        optimizer.zero_grad()
    figures["peak"] = peak_bytes()
else:
    import steadystep

    body_ended = None

    def timed_loss(model, batch):
        if body_ended:
            figures["blocked"].append(time.perf_counter() - body_ended)
        return problem.loss_fn(model, batch)

    for step in steadystep.Run(model, optimizer, dataset, loader_workers=0).train(timed_loss):
        if step.number == 19:  # the first checkpoint follows step 20
            figures["peak"] = peak_bytes()
        if step.number > 20 and step.number % 20 == 15:
            began = time.perf_counter()
            held = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            figures["copy"].append(time.perf_counter() - began)
            del held
        body_ended = time.perf_counter() if step.number % 20 == 0 else None
if rank == 0:
    results.write_text(json.dumps(figures))
