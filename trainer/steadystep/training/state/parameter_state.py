"""What an optimizer keeps for one parameter, taken apart so that it can travel or be stored by itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from steadystep.training.state.serialization import dtype_named, flatten_state, readable_name, unflatten_state
from steadystep.training.state.snapshot import plain


class TensorLayout(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]
    on_device: bool

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel() * dtype_named(self.dtype).itemsize

    def new(self, parameter: torch.Tensor) -> torch.Tensor:
        """Laid out like the parameter if it has its shape, as a fused optimizer demands."""
        dtype, device = dtype_named(self.dtype), parameter.device if self.on_device else "cpu"
        if tuple(self.shape) == parameter.shape:
            return torch.empty_like(parameter.detach(), dtype=dtype, device=device)
        return torch.empty(tuple(self.shape), dtype=dtype, device=device)


class StateLayout(NamedTuple):
    """All but the tensors' contents. It is plain JSON."""

    outline: Any
    tensors: Sequence[TensorLayout]

    @classmethod
    def from_json(cls, value: Any) -> "StateLayout":
        return cls(value[0], [TensorLayout(*one) for one in value[1]])

    @property
    def size(self) -> int:
        return sum(one.size for one in self.tensors)

    def filled(self, tensors: Sequence[torch.Tensor]) -> dict[Any, Any]:
        by_name = {one.name: tensor for one, tensor in zip(self.tensors, tensors, strict=True)}
        state: dict[Any, Any] = unflatten_state(self.outline, by_name)
        return state


def take_apart(state: Mapping[Any, Any], name: str) -> tuple[StateLayout, list[torch.Tensor]]:
    """`name` is the parameter's."""

    def name_of(path: Sequence[object]) -> str:
        return readable_name(("optimizer", name, *path))

    outline, tensors = flatten_state(plain(state, f"the optimizer's state of {name}", copy_tensors=False), name_of)
    layouts = [TensorLayout(key, str(one.dtype), list(one.shape), not one.is_cpu) for key, one in tensors.items()]
    return StateLayout(outline, layouts), list(tensors.values())


def put_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, state: dict[Any, Any]) -> None:
    """An empty one is none."""
    if state:
        optimizer.state[parameter] = state
    else:
        optimizer.state.pop(parameter, None)
