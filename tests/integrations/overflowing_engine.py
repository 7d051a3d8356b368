"""DeepSpeed's engine with two parameter groups, a scheduler of its own in the config, and an overflow in step 3."""

import json
import os
from pathlib import Path

import deepspeed
import torch

from steadystep.integrations.deepspeed import initialize

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # as in the example
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW([{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 0.5}])
config = {
    "bf16": {"enabled": True, "check_grad_overflow": True},  # few CPUs have fp16, whose overflows go the same way
    "zero_optimization": {"stage": 1},
    "scheduler": {"type": "WarmupLR", "params": {}},
}
engine, *_ = initialize(model=model, optimizer=optimizer, config=config)

with Path(json.loads(os.environ["SCRIPT"])["notes"], "steps.jsonl").open("w") as notes:
    for step in range(1, int(os.environ["STEADYSTEP_TOTAL_STEPS"]) + 1):
        rates = [group["lr"] for group in optimizer.param_groups]
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(torch.full((1, 2), torch.inf if step == 3 else 1, dtype=torch.bfloat16)).sum())
            engine.step()
        print(json.dumps({"rates": rates, "applied": engine.was_step_applied()}), file=notes)
