"""Squared gradient norms for the noise scale. They are only read: no gradient is changed or copied."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

_FLOOR = 1e-3  # of a tensor's mean second moment: a weight that has hardly had a gradient must not drown the rest


def is_adam_like(optimizer: torch.optim.Optimizer) -> bool:
    return "betas" in optimizer.defaults and "eps" in optimizer.defaults


class ParameterNorm(NamedTuple):
    norm: torch.Tensor  # of one parameter's gradient
    weight: float  # of its square


class GradientNorms:
    """For one step. Under Adam and its kin, of the gradient as that optimizer scales it."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._scales: dict[int, tuple[torch.Tensor, float]] = {}  # by id of the parameter: its floor and its weight
        self._steps: dict[int, Any] | None = None  # likewise: how many updates it has had

    @contextlib.contextmanager
    def of_backward(self) -> Iterator[list[ParameterNorm]]:
        """Yields a list that gets the parts of the squared norm of this backward pass alone."""
        parts: list[ParameterNorm] = []
        self._read_steps()

        def note(parameter: nn.Parameter, group: dict[str, object], gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                parts.append(self._part(parameter, group, gradient))

        with contextlib.ExitStack() as hooks:
            for parameter, group in self._trained():
                hooks.callback(parameter.register_hook(functools.partial(note, parameter, group)).remove)
            yield parts

    def of_step(self, only: Collection[int] | None = None) -> float:
        """`only` has ids of parameters."""
        self._read_steps()
        wanted = ((p, group) for p, group in self._trained() if only is None or id(p) in only)
        return add_up([[self._part(p, group, p.grad) for p, group in wanted if p.grad is not None]])[0]

    def scale_of(self, parameter: nn.Parameter) -> torch.Tensor:
        """What each element of its gradient is multiplied by before it is squared."""
        self._read_steps()
        group = self._groups.get(id(parameter))
        scale, weight = self._scale(parameter, group) if group else (None, 0)
        return torch.full_like(parameter, weight**0.5) if scale is None else scale.mul_(weight**0.5)

    @functools.cached_property
    def _groups(self) -> dict[int, dict[str, object]]:
        return {id(parameter): group for parameter, group in self._trained()}

    def _read_steps(self) -> None:
        """A fused optimizer counts on the device, where reading each count would be a wait."""
        if self._steps is None:
            counts = {id(p): self._optimizer.state.get(p, {}).get("step", 1e9) for p, _ in self._trained()}
            apart = {key: count for key, count in counts.items() if isinstance(count, torch.Tensor) and count.is_cuda}
            self._steps = counts | dict(zip(apart, _read([one.reshape(()) for one in apart.values()]), strict=True))

    def _trained(self) -> Iterator[tuple[nn.Parameter, dict[str, object]]]:
        return ((p, group) for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad)

    def _part(self, parameter: nn.Parameter, group: dict[str, object], gradient: torch.Tensor) -> ParameterNorm:
        scale, weight = self._scale(parameter, group)
        scaled = gradient if scale is None else scale.mul_(gradient)
        return ParameterNorm(torch.linalg.vector_norm(scaled, dtype=_wide(parameter)), weight)

    def _scale(self, parameter: nn.Parameter, group: dict[str, object]) -> tuple[torch.Tensor | None, float]:
        state = self._optimizer.state.get(parameter, {})
        second, betas = state.get("exp_avg_sq"), group.get("betas")
        if not (isinstance(second, torch.Tensor) and second.shape == parameter.shape and isinstance(betas, Sequence)):
            # A weight that Adam has not yet seen has no scale to be measured in.
            return None, 0 if not state and is_adam_like(self._optimizer) else 1
        second = second.to(_wide(parameter))
        if id(parameter) not in self._scales:
            assert self._steps is not None
            bias_correction = 1 - float(betas[1]) ** float(self._steps[id(parameter)])
            self._scales[id(parameter)] = second.mean().mul_(_FLOOR).add_(1e-16), bias_correction
        floor, weight = self._scales[id(parameter)]
        return second.maximum(floor).rsqrt_(), weight


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def add_up(passes: Sequence[Sequence[ParameterNorm]]) -> list[float]:
    norms = iter(_read([part.norm for parts in passes for part in parts]))
    return [sum((norm := next(norms)) * norm * part.weight for part in parts) for parts in passes]


def _read(scalars: list[torch.Tensor]) -> list[float]:
    return torch.stack(scalars).tolist() if scalars else []
