"""The time to send the large model's state once: one flat broadcast by gloo, into memory that is new."""

import json
import os
import time
from pathlib import Path

import problem
import torch
import torch.distributed as dist

rank, results = int(os.environ["RANK"]), Path(os.environ["RESULTS"])
dist.init_process_group("gloo", f"file://{results}.store", rank=rank, world_size=2)
state = torch.ones(3 * sum(parameter.numel() for parameter in problem.build()[0].parameters()))
seconds = []
for _ in range(9):
    dist.barrier()
    began = time.perf_counter()
    dist.broadcast(torch.empty_like(state) if rank else state, 0)
    dist.barrier()
    seconds.append(time.perf_counter() - began)
if rank == 0:
    results.write_text(json.dumps({"seconds": seconds, "bytes": state.nbytes}))
