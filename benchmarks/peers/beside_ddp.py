"""A job that takes turns with plain DDP in the same processes, so that both meet the same machine."""

import json
import os
import time
from pathlib import Path

import problem
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import steadystep

TURN = int(os.environ["TURN"])
rank, world_size, results = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(os.environ["RESULTS"])
passes = int(os.environ["STEADYSTEP_ACCUMULATION_STEPS"])

dist.init_process_group("gloo", f"file://{results}.store", rank=rank, world_size=world_size)
twin, twin_optimizer, dataset = problem.build()
twin = torch.nn.parallel.DistributedDataParallel(twin)
batches = iter(DataLoader(dataset, int(os.environ["STEADYSTEP_MICRO_BATCH_SIZE"]), shuffle=True, num_workers=1))


def plain_step():
    for _ in range(passes - 1):
        with twin.no_sync():
            (problem.loss_fn(twin, next(batches)) / passes).backward()
    (problem.loss_fn(twin, next(batches)) / passes).backward()
    twin_optimizer.step()
    twin_optimizer.zero_grad()


ratios, began = [], None
for step in steadystep.Run(*problem.build(), loader_workers=1).train(problem.loss_fn):
    if step.number % TURN == 0:
        switched = time.perf_counter()
        for _ in range(TURN):
            plain_step()
        if began:
            ratios.append((time.perf_counter() - switched) / (switched - began))
        began = time.perf_counter()
if rank == 0:
    results.write_text(json.dumps(ratios))
