"""Prints each step's number. It trains slowly until its output folder has a file `hurry`."""

import os
import time
from pathlib import Path

import torch

import steadystep

hurry = Path(os.environ["STEADYSTEP_OUTPUT_DIR"], "hurry")
model = torch.nn.Linear(1024, 1024)
run = steadystep.Run(model, torch.optim.SGD(model.parameters()), torch.ones(8, 1024), loader_workers=0)
for step in run.train(lambda model, batch: model(batch).mean()):
    print("step", step.number)
    time.sleep(0 if hurry.exists() else 0.5)
