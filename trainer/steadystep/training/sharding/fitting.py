"""Whether a worker has the memory for its part of the state. Only what is sure to be needed is counted."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from steadystep.contract.memory import StateSize, gibibytes
from steadystep.training.optim.gradient_norms import is_adam_like
from steadystep.training.optim.several import is_torchs_own

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_of_worker(device: torch.device) -> int:
    """Its GPU's, or its share of the container's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def moments_of(optimizer: torch.optim.Optimizer) -> int:
    """How many tensors of a parameter's size it will keep. Known beforehand only of torch's own."""
    if not is_torchs_own(optimizer):
        return 0
    return 2 if is_adam_like(optimizer) else int(bool(optimizer.defaults.get("momentum")))


def size_of(parameters: Iterable[torch.Tensor], moments: float) -> StateSize:
    sizes = [(one.numel() * one.element_size(), one.requires_grad) for one in parameters]
    trained = sum(size for size, is_trained in sizes if is_trained)
    return StateSize(sum(size for size, _ in sizes), trained, moments * trained)


def shortage(workers: int, needed: float, memory: int) -> str | None:
    if needed <= memory:
        return None
    sizes = f"needs {gibibytes(needed)} for weights, gradients and the optimizer's state, and has {gibibytes(memory)}"
    return f"With {workers} in the job, a worker {sizes}."
