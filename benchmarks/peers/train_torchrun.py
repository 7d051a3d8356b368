"""It saves a checkpoint at every step, so that a restart loses none."""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent))  # --run-path leaves that out
import problem

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model, optimizer, dataset = problem.build()
saved, done = Path(os.environ["STEP_TIMES"]).with_name("state.pt"), 0
if saved.exists():
    weights, moments, done = torch.load(saved)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
wrapped = torch.nn.parallel.DistributedDataParallel(model)

for step in itertools.count(done + 1):
    problem.loss_fn(wrapped, problem.share_of(dataset, step, rank, world_size)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), step), saved.with_suffix(".draft"))
        saved.with_suffix(".draft").replace(saved)
    problem.note_step(step, rank)
