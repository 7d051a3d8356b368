"""Loads an optimizer's state by its parameters' names, and exactly as it was saved."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from steadystep.training.base.errors import Refusal
from steadystep.training.optim.several import is_torchs_own


def put_in_order(optimizer: Optimizer, groups: Sequence[Sequence[str]], name_of: Mapping[int, str]) -> None:
    """torch matches state to parameters by position, which differs between processes if they came from a set."""
    for number, (group, names) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
        own = {name_of[id(parameter)]: parameter for parameter in group["params"]}
        if odd := sorted(own.keys() ^ set(names)):
            raise Refusal(f"The run's optimizer does not fit this script's: in group {number}, only one has {odd[0]}.")
        group["params"][:] = [own[name] for name in names]


def load_exactly(optimizer: Optimizer, stored: dict[str, Any]) -> None:
    if is_torchs_own(optimizer):
        stored = stored | {
            "param_groups": [one | {"params": _Indexes(one["params"])} for one in stored["param_groups"]]
        }
    optimizer.load_state_dict(stored)
    _undo_casts(optimizer, stored)
    _lay_out_like_parameters(optimizer)


class _Indexes(list[int]):
    """torch searches this list once for each tensor, which takes seconds with thousands of them."""

    def __contains__(self, index: object) -> bool:
        return index in self._as_set

    @cached_property
    def _as_set(self) -> set[int]:
        return set(self)


def _undo_casts(optimizer: Optimizer, stored: Mapping[str, Any]) -> None:
    """`load_state_dict` gives every tensor its parameter's type, which would round an fp32 copy of bf16 weights."""
    for group, saved in zip(optimizer.param_groups, stored.get("param_groups", ()), strict=False):
        for parameter, index in zip(group["params"], saved["params"], strict=False):
            if parameter in optimizer.state and index in stored.get("state", ()):
                optimizer.state[parameter] = _as_saved(optimizer.state[parameter], stored["state"][index])


def _lay_out_like_parameters(optimizer: Optimizer) -> None:
    """A fused kernel walks a parameter and its moments as flat memory. A sharded checkpoint keeps no strides."""
    for parameter in (one for group in optimizer.param_groups if group.get("fused") for one in group["params"]):
        for key, value in (state := optimizer.state.get(parameter, {})).items():
            is_moment = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_moment and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter.detach(), dtype=value.dtype).copy_(value)


def _as_saved(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return saved.to(loaded.device) if loaded.dtype != saved.dtype and loaded.shape == saved.shape else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _as_saved(value, saved.get(key)) for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_as_saved, loaded, saved))
    return saved if isinstance(saved, str) else loaded  # it takes a string for a sequence, and garbles it
