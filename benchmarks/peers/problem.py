"""The models that every system trains, and the log in which every worker notes its steps."""

import contextlib
import os
import time
from pathlib import Path

import torch
from torch.nn import functional

from steadystep.workloads.gpt.model import GPT

GLOBAL_BATCH = {"small": 24, "large": 6, "300MB": 6, "1GB": 6, "many": 6, "100M": 6, "1B": 6}
_SHAPES = {
    "small": {"layers": 2, "width": 64, "heads": 4, "context": 64},
    "large": {"layers": 5, "width": 368, "heads": 4, "context": 64},  # with AdamW's moments, 100 MB
    "300MB": {"layers": 8, "width": 512, "heads": 4, "context": 64},
    "1GB": {"layers": 12, "width": 768, "heads": 4, "context": 64},
    "many": {"layers": 1667, "width": 8, "heads": 2, "context": 8},  # 20,000 tensors
    "100M": {"layers": 8, "width": 1024, "heads": 8, "context": 512},
    "1B": {"layers": 20, "width": 2048, "heads": 16, "context": 512},
}
SIZE = os.environ.get("MODEL", "small")
ON_A_GPU = ("100M", "1B")
DEVICE = "cuda" if SIZE in ON_A_GPU else "cpu"


def parameters_of(size):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in GPT(**_SHAPES[size], dropout=0).parameters())


def build():
    if DEVICE == "cuda":  # NCCL refuses two ranks on one card, unless it takes them for two hosts
        os.environ["NCCL_HOSTID"] = str(os.getpid())
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = GPT(**_SHAPES[SIZE], dropout=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=DEVICE == "cuda" or None)
    return model, optimizer, torch.randint(256, (24_000, _SHAPES[SIZE]["context"] + 1))


def loss_fn(model, windows):
    with torch.autocast("cuda", torch.bfloat16) if DEVICE == "cuda" else contextlib.nullcontext():
        return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def share_of(dataset, step, rank, world_size):
    """The same global batch at any size, as the other systems' users would have to arrange."""
    size = GLOBAL_BATCH[SIZE]
    return dataset[step * size % len(dataset) :][:size].tensor_split(world_size)[rank]


def note_step(step, rank):
    with Path(os.environ["STEP_TIMES"]).open("a") as log:
        log.write(f"{step} {time.time()} {os.getpid()} {rank}\n")
