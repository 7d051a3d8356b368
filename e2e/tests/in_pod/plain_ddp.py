"""A DDP script with nothing of Steadystep but its env. Until the path in HURRY exists it dawdles."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

micro_size, passes, total = (
    int(os.environ[f"STEADYSTEP_{name}"]) for name in ("MICRO_BATCH_SIZE", "ACCUMULATION_STEPS", "TOTAL_STEPS")
)
output = Path(os.environ["STEADYSTEP_OUTPUT_DIR"])
output.mkdir(exist_ok=True)
dist.init_process_group("gloo")

model, done = nn.parallel.DistributedDataParallel(nn.Linear(4, 1)), 0
optimizer = torch.optim.SGD(model.parameters())
if (output / "state.pt").exists():
    weights, done = torch.load(output / "state.pt")
    model.load_state_dict(weights)

for step in range(done + 1, total + 1):
    rate = optimizer.param_groups[0]["lr"] = 1 - (step - 1) / total
    samples = torch.tensor(0)
    for _ in range(passes):
        (model(torch.randn(micro_size, 4)).square().mean() / 100).backward()
        samples += micro_size
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(samples)
    if dist.get_rank() == 0:
        with (output / "log.jsonl").open("a") as log:
            line = {"step": step, "lr": rate, "samples": int(samples), "worldSize": dist.get_world_size()}
            log.write(json.dumps(line) + "\n")
        torch.save((model.state_dict(), step), output / "draft.pt")
        (output / "draft.pt").replace(output / "state.pt")
    if not Path(os.environ["HURRY"]).exists():
        time.sleep(1)
dist.destroy_process_group()
