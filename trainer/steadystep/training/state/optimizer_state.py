"""Loads an optimizer's state by its parameters' names, and exactly as it was saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steadystep.training.base.errors import Refusal


def put_in_order(optimizer: Optimizer, groups: Sequence[Sequence[str]], name_of: Mapping[int, str]) -> None:
    """torch matches state to parameters by position, which differs between processes if they came from a set."""
    for number, (group, names) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
        own = {name_of[id(parameter)]: parameter for parameter in group["params"]}
        if odd := sorted(own.keys() ^ set(names)):
            raise Refusal(f"The run's optimizer does not fit this script's: in group {number}, only one has {odd[0]}.")
        group["params"][:] = [own[name] for name in names]


def undo_casts(optimizer: Optimizer, stored: Mapping[str, Any]) -> None:
    """`load_state_dict` gives every tensor its parameter's type, which would round an fp32 copy of bf16 weights."""
    for group, saved in zip(optimizer.param_groups, stored.get("param_groups", ()), strict=False):
        for parameter, index in zip(group["params"], saved["params"], strict=False):
            if parameter in optimizer.state and index in stored.get("state", ()):
                optimizer.state[parameter] = _as_saved(optimizer.state[parameter], stored["state"][index])


def _as_saved(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return saved.to(loaded.device) if loaded.dtype != saved.dtype and loaded.shape == saved.shape else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _as_saved(value, saved.get(key)) for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_as_saved, loaded, saved))
    return saved if isinstance(saved, str) else loaded  # it takes a string for a sequence, and garbles it
