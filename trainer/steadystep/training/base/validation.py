"""What cannot be trained, said before training starts."""

import inspect
import os
from collections.abc import Sized
from typing import TypeGuard

import torch
from torch import nn
from torch.utils.data import IterableDataset

from steadystep.contract import env
from steadystep.training.base.errors import Refusal

# By name: importing these classes takes seconds, and FSDP2 makes its own at run time.
_SHARDING_CLASSES = {"FSDPModule", "DTensor", "ZeroRedundancyOptimizer"}


def dataset_length(dataset: object) -> int:
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise Refusal("Pass the dataset itself, not a DataLoader: Steadystep forms the batches.")
    if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise Refusal(f"A dataset needs __len__ and __getitem__, or __iter__; a {type(dataset).__name__} will not do.")
    if not len(dataset):
        raise Refusal("The dataset is empty.")
    if _is_of_splits(dataset):
        raise Refusal(f"The dataset is a dict of {', '.join(dataset):.200}. Pass one of those splits.")
    return len(dataset)


def _is_of_splits(dataset: object) -> TypeGuard[dict[str, object]]:
    """As Hugging Face's DatasetDict. Another subclass may take numbers in its `__getitem__`."""
    is_known = type(dataset) is dict or type(dataset).__module__.startswith("datasets.")
    return is_known and isinstance(dataset, dict) and all(isinstance(key, str) for key in dataset)


def check_launch() -> None:
    """Under Recreate the command starts a replica's processes. With too few, each would train alone."""
    launched = os.environ.get("WORLD_SIZE", "1")
    if env.SETTINGS in os.environ and (workers := os.environ.get(env.WORLD_SIZE, launched)) != launched:
        raise Refusal(
            f"The job has {workers} workers, but this script was launched as {launched}. "
            "Start it with torchrun, and leave the number of processes to the job."
        )


def check_model(model: nn.Module, *, may_be_sharded: bool = False) -> None:
    if not isinstance(model, nn.Module):
        raise Refusal(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    for name, module in model.named_modules():
        where = f"The layer {name!r}" if name else "The model"
        if type(module).__name__ == "FullyShardedDataParallel":
            raise Refusal(
                f"{where} is sharded by FSDP's first version. Pass the plain model, and set sharding to Full."
            )
        if not may_be_sharded and (_is_sharded(module) or any(map(_is_sharded, module.parameters(recurse=False)))):
            raise Refusal(f"{where} is sharded. For FSDP2, set sharding to Full.")
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise Refusal(f"{where} is wrapped in {type(module).__name__}. Pass the model itself.")
        if isinstance(module, nn.SyncBatchNorm):
            raise Refusal(f"{where} is a SyncBatchNorm, which is not supported. Use BatchNorm under Bitwise.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refusal(f"{where} has sparse gradients, which are not supported. Set sparse=False.")
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise Refusal(f"{where} is lazy and has no shape yet. Run one forward pass before making the Run.")


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    name = type(optimizer).__name__
    if not hasattr(optimizer, "param_groups"):
        raise Refusal(f"The optimizer must be a torch.optim.Optimizer, not {name}.")
    if _is_sharded(optimizer):
        raise Refusal(f"{name} is not supported. Pass a plain optimizer, and set sharding to Optimizer.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        raise Refusal(f"{name} is not supported: it computes the loss several times in a step.")


def _is_sharded(value: object) -> bool:
    return any(base.__name__ in _SHARDING_CLASSES for base in type(value).__mro__)
