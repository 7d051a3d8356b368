"""Plain DDP at a fixed size, until it is stopped."""

import itertools

import problem
import torch
import torch.distributed as dist

dist.init_process_group("nccl" if problem.DEVICE == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model, optimizer, dataset = problem.build()
wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

for step in itertools.count(1):
    loss = problem.loss_fn(wrapped, problem.share_of(dataset, step, rank, world_size).to(problem.DEVICE))
    loss.backward()
    loss.item()  # as a loop that logs its loss does, and so that the step is noted once it has been made
    optimizer.step()
    optimizer.zero_grad()
    problem.note_step(step, rank)
