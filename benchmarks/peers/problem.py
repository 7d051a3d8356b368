"""The models that every system trains, and the log in which every worker notes its steps."""

import os
import time
from pathlib import Path

import torch
from torch.nn import functional

from steadystep.workloads.gpt.model import GPT

GLOBAL_BATCH = {"small": 24, "large": 6}
_SHAPES = {
    "small": {"layers": 2, "width": 64, "heads": 4, "context": 64},
    "large": {"layers": 5, "width": 368, "heads": 4, "context": 64},  # with AdamW's moments, 100 MB
}
SIZE = os.environ.get("MODEL", "small")


def build():
    torch.manual_seed(0)
    model = GPT(**_SHAPES[SIZE], dropout=0)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4), torch.randint(256, (24_000, 65))


def loss_fn(model, windows):
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def share_of(dataset, step, rank, world_size):
    """The same global batch at any size, as the other systems' users would have to arrange."""
    size = GLOBAL_BATCH[SIZE]
    return dataset[step * size % len(dataset) :][:size].tensor_split(world_size)[rank]


def note_step(step, rank):
    with Path(os.environ["STEP_TIMES"]).open("a") as log:
        log.write(f"{step} {time.time()} {os.getpid()} {rank}\n")
