"""A user's own script. Until the path in HURRY exists it dawdles, so that it outlasts what a test does to it."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import steadystep


def loss_fn(model, batch):
    inputs, targets = batch
    time.sleep(float(os.environ.get("SECONDS_A_SAMPLE", 0)) * len(inputs))  # as a host waits for its GPU
    return nn.functional.mse_loss(model(inputs), targets)


torch.manual_seed(0)
inputs = torch.randn(500, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
dataset = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True).sin())
run = steadystep.Run(model, torch.optim.AdamW(model.parameters()), dataset, loader_workers=0)
for step in run.train(loss_fn):
    if step.number == int(os.environ.get("RAISE_AT", 0)):
        raise ZeroDivisionError(f"a bug in step {step.number}")
    if not Path(os.environ["HURRY"]).exists():
        time.sleep(1)
