"""What a `state_dict` leaves out: modes, numbers and tensors that the script has changed since it made its Run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from steadystep.training.base import torch_private

_LARGEST_TENSOR = 2**24  # in bytes
_NUMBERS = (type(None), bool, int, float)
_ABSENT = object()


class Attributes:
    """Only changes are kept, so that a value which the user has since mended in the script is not overwritten."""

    def __init__(self, owners: Mapping[str, object], device: torch.device) -> None:
        self._owners, self._device = owners, device
        self._marks = {name: _marks(owner) for name, owner in owners.items()}
        self._first = {name: _copies(_attributes(owner)) for name, owner in owners.items()}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Each value comes with whether it lay on the worker's device."""
        changes = {name: self._changes(name) for name in self._owners}
        return {
            name: {key: (value, isinstance(value, torch.Tensor) and not value.is_cpu) for key, value in changed.items()}
            for name, changed in changes.items()
            if changed
        }

    def load_state_dict(self, stored: Mapping[str, Mapping[str, Any]]) -> None:
        for name, owner in self._owners.items():
            first = self._first[name]
            reverted = _copies({key: first[key] for key in self._changes(name) if key in first})
            for key, value in reverted.items():
                setattr(owner, key, value)
            for key, (value, on_device) in stored.get(name, {}).items():
                setattr(owner, key, value.to(self._device) if on_device else value)

    def _changes(self, name: str) -> dict[str, Any]:
        owner, before = self._owners[name], self._marks[name]
        values = _attributes(owner)
        changed = {key: values[key] for key, mark in _marks(owner).items() if mark != before.get(key, _ABSENT)}
        if all(map(_can_travel, changed.values())):
            return changed
        # A flag must not travel without the cache that it speaks of.
        return {key: value for key, value in changed.items() if key == "training"}


def _attributes(owner: object) -> dict[str, Any]:
    if isinstance(owner, nn.Module):
        buffers = owner.named_buffers(recurse=False)
        caches = {name: one for name, one in buffers if not torch_private.is_persistent(owner, name)}
        return {key: value for key, value in vars(owner).items() if key not in _OF_EVERY_MODULE} | caches
    return {key: value for key, value in vars(owner).items() if key not in _OF_EVERY_OPTIMIZER}


def _marks(owner: object) -> dict[str, object]:
    """For each attribute, what is different once it has changed."""

    def mark(value: Any) -> object:
        if type(value) in (*_NUMBERS, str):
            return repr(value)
        if isinstance(value, torch.Tensor):
            return _Identity(value), torch_private.times_changed(value)
        return len(value) if isinstance(value, dict | list | set) else None

    return {key: mark(value) for key, value in _attributes(owner).items()}


class _Identity:
    """Equal for the same object. It holds the object, whose id could otherwise be given to another."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _can_travel(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not value.requires_grad and value.nbytes <= _LARGEST_TENSOR
    return type(value) in _NUMBERS


def _copies(values: Mapping[str, Any]) -> dict[str, Any]:
    travelling = {key: value for key, value in values.items() if _can_travel(value)}
    return {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in travelling.items()}


_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_OF_EVERY_OPTIMIZER = {"state", "param_groups", "defaults"}
