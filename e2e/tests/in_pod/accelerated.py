"""A loop written with Accelerate. Until the path in HURRY exists it dawdles."""

import os
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from steadystep.integrations.accelerate import Run

torch.manual_seed(0)
accelerator, model = Accelerator(), nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
run = Run(accelerator, model, optimizer, torch.randn(500, 8), loader_workers=0)
for inputs in run.batches():
    with accelerator.accumulate(model):
        run.backward((model(inputs) - inputs[:, :1].sin()).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients and not Path(os.environ["HURRY"]).exists():
        time.sleep(1)
