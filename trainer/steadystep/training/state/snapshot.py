"""Copies a state_dict into what `torch.load(weights_only=True)` can read back."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from steadystep.training.base import torch_private
from steadystep.training.base.dtensors import is_dtensor
from steadystep.training.base.errors import Refusal
from steadystep.training.state.serialization import identity

_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_MAPPINGS: dict[type, type] = {OrderedDict: OrderedDict, Counter: Counter}


def plain(value: Any, path: str, *, copy_tensors: bool) -> Any:
    """With `copy_tensors`, the result is on the CPU and shares nothing with the original."""
    copies: dict[object, torch.Tensor] = {}

    def convert(value: Any, path: str) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, torch.Tensor):
            return copy_of(value) if copy_tensors else value.detach()
        if type(value) in (list, tuple, set):
            return type(value)(convert(item, f"{path}[{index}]") for index, item in enumerate(value))
        if isinstance(value, Mapping):
            items = {convert(key, path): convert(item, f"{path}[{key!r}]") for key, item in value.items()}
            converted = _MAPPINGS.get(type(value), dict)(items)
            torch_private.set_layer_versions(converted, torch_private.layer_versions(value))
            return converted
        raise Refusal(
            f"{path} is a {type(value).__name__}, which cannot be saved safely. "
            "A state_dict may hold tensors, numbers, strings, and lists, tuples and dicts of those."
        )

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor):
            return tensor.detach().clone()
        if tensor.layout != torch.strided:
            return tensor.detach().to("cpu", copy=True)
        if (key := identity(tensor)) not in copies:  # tied weights stay one tensor
            copies[key] = tensor.detach().to("cpu", copy=True)  # not to pinned memory, which torch never gives back
        return copies[key]

    converted = convert(value, path)
    copies.clear()  # `convert` refers to itself, so it would hold them until the next garbage collection
    return converted


def weights_sha256(weights: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for value in weights.values():
        if isinstance(value, torch.Tensor):
            digest.update(tensor_bytes(value))
    return digest.hexdigest()


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().data
