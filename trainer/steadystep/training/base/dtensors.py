"""FSDP2's parameters are DTensors, of which each worker has some rows. Importing that class takes seconds."""

import traceback
from collections.abc import Iterable
from typing import Any

import torch


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def is_raised_by_dtensor(error: Exception) -> bool:
    """For an operation that it cannot make, and not for a lost peer or a lack of memory."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_its_own = any(frame.f_globals.get("__name__", "").startswith("torch.distributed.tensor") for frame in frames)
    return is_its_own and (isinstance(error, AssertionError | NotImplementedError) or "DTensor" in str(error))


def is_fsdp_unit(module: object) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def local_part(tensor: Any) -> torch.Tensor:
    """What this worker has of it, in the same memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor
    return part


def reshard(modules: Iterable[Any]) -> None:
    """After a forward pass that no backward pass follows, FSDP2 may have left whole parameters in them."""
    for module in modules:
        if is_fsdp_unit(module):
            module.reshard()


def own_rows(tensor: Any) -> range:
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size())
    return range(len(tensor))[mesh.get_local_rank() * each :][:each]
