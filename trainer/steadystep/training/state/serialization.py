"""A snapshot as JSON, with its tensors taken out so that they can travel as they lie in memory."""

import base64
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from steadystep.training.base import torch_private
from steadystep.training.base.dtensors import is_dtensor

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


def _exact_name(path: tuple[object, ...]) -> str:
    return json.dumps(path, default=str)


def readable_name(path: Sequence[object]) -> str:
    return "/".join(str(key).strip("'") for key in path)


def flatten_state(
    value: Any, name_of: Callable[[tuple[object, ...]], str] = _exact_name
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Takes what `plain` gives. The tensors are named by their paths, and one that occurs twice by its first."""
    tensors: dict[str, torch.Tensor] = {}
    names: dict[object, str] = {}

    def outline(value: Any, path: tuple[object, ...]) -> Any:
        kind = type(value).__name__
        if isinstance(value, torch.Tensor):
            dense = value if value.layout == torch.strided else value.to_dense()
            if (name := names.get(key := identity(dense))) is None:
                name = names[key] = name_of(path) + (f"#{len(tensors)}" if name_of(path) in tensors else "")
                tensors[name] = dense
            return ["tensor", name, value.is_sparse]
        if kind in _SEQUENCES:
            return [kind, [outline(item, (*path, index)) for index, item in enumerate(value)]]
        if kind in _MAPPINGS:
            items = [[outline(key, path), outline(item, (*path, repr(key)))] for key, item in value.items()]
            return [kind, items, outline(torch_private.layer_versions(value), path)]
        if isinstance(value, bytes):
            return [kind, base64.b64encode(value).decode()]
        return [kind, str(value)] if isinstance(value, complex | torch.dtype | torch.device) else value

    return outline(value, ()), tensors


def unflatten_state(outline: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match outline:
        case ["tensor", name, is_sparse]:
            return tensors[name].to_sparse() if is_sparse else tensors[name]
        case [kind, items] if kind in _SEQUENCES:
            return _SEQUENCES[kind]([unflatten_state(item, tensors) for item in items])
        case [kind, items, metadata]:
            mapping = _MAPPINGS[kind](
                {unflatten_state(key, tensors): unflatten_state(item, tensors) for key, item in items}
            )
            torch_private.set_layer_versions(mapping, unflatten_state(metadata, tensors))
            return mapping
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["complex", text]:
            return complex(text)
        case ["dtype", text]:
            return dtype_named(text)
        case ["device", text]:
            return torch.device(text)
    return outline


def identity(tensor: torch.Tensor) -> Sequence[object]:
    """Equal for two views of the same elements, such as tied weights."""
    if is_dtensor(tensor):
        return (id(tensor),)  # a worker may have none of its rows
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r:.40} is no dtype")
    return dtype
