"""What the script's `encode` makes of micro-batches, and all workers' together."""

import collections
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadystep.training.base.errors import Refusal
from steadystep.training.comm.group import Group
from steadystep.training.state.serialization import dtype_named


class Encoding(NamedTuple):
    """Of one micro-batch."""

    outline: Any  # the containers that the tensors came in, as JSON
    tensors: list[Tensor]
    samples: int

    @classmethod
    def of(cls, encoded: Any, samples: int) -> "Encoding":
        tensors: list[Tensor] = []
        outline = _outline(encoded, tensors)
        # Any other rows would be joined in an order that depends on how the step was split.
        for tensor in tensors:
            if len(tensor) != samples:
                raise Refusal(
                    f"encode gave a tensor of shape {tuple(tensor.shape)} for {samples} samples. Each needs one row "
                    "for each sample: return negatives and the like as tensors of their own, or in a second dimension."
                )
        return cls(outline, tensors, samples)

    @property
    def encoded(self) -> Any:
        return _rebuilt(self.outline, iter(self.tensors))

    def distance_to(self, other: "Encoding") -> float:
        """Relative, and of the tensor in which it is greatest. Waits for the device."""
        if [one.shape for one in self.tensors] != [one.shape for one in other.tensors]:
            return math.inf
        pairs = ((a.detach().double(), b.detach().double()) for a, b in zip(self.tensors, other.tensors, strict=True))
        return max((float(((a - b).norm() / a.norm()).nan_to_num(0)) for a, b in pairs), default=0)

    def detached(self) -> "Encoding":
        # A copy, since a slice would keep alive all that it was cut from.
        tensors = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in self.tensors]
        return Encoding(self.outline, tensors, self.samples)


class _Share(NamedTuple):
    """What a worker has for the others."""

    kinds: list[Any]  # for each micro-batch: its outline, and each tensor's type and shape but for its rows
    rows: list[int]  # of each tensor
    differentiable: list[bool]
    samples: int


class WholeStep:
    """All workers' encodings, in the step's order."""

    def __init__(self, shares: Sequence[_Share], own: Sequence[Encoding], group: Group, device: torch.device) -> None:
        kinds = [kind for share in shares for kind in share.kinds]
        if other := next((kind for kind in kinds if kind != kinds[0]), None):
            raise Refusal(
                f"encode gave {kinds[0]!s:.300} for one micro-batch and {other!s:.300} for another. Only the number "
                "of samples may differ: pool over tokens, or pad to a fixed length."
            )
        self.samples = sum(share.samples for share in shares)
        self._outline: Any
        self._outline, layouts = kinds[0] if kinds else (None, [])
        self._tensors, self._starts = list[Tensor](), list[int]()
        for index, (dtype, shape) in enumerate(layouts):
            rows = [share.rows[index] if share.kinds else 0 for share in shares]
            parts = [one.tensors[index].detach().to(device) for one in own]
            whole = _gather_rows(group, parts, rows, torch.empty((0, *shape), dtype=dtype_named(dtype), device=device))
            self._tensors.append(whole.requires_grad_(any(s.differentiable[index] for s in shares if s.kinds)))
            self._starts.append(sum(rows[: group.rank]))
        self._gradients: Sequence[Tensor | None] = [None] * len(layouts)
        self._direct: list[tuple[Tensor, Tensor | None]] = []

    @classmethod
    def gather(cls, own: Sequence[Encoding] | None, group: Group, device: torch.device) -> "WholeStep | None":
        """Collective. None if any worker has none to give, as its memory ran out."""
        columns = list(zip(*(one.tensors for one in own or ()), strict=False))
        share = _Share(
            [[one.outline, [[str(tensor.dtype), tensor.shape[1:]] for tensor in one.tensors]] for one in own or ()],
            [sum(map(len, column)) for column in columns],
            [any(tensor.requires_grad for tensor in column) for column in columns],
            sum(one.samples for one in own or ()),
        )
        found = [json.loads(text) for text in group.gather_bytes(json.dumps(None if own is None else share).encode())]
        return None if own is None or None in found else cls([_Share(*one) for one in found], own, group, device)

    @property
    def encoded(self) -> Any:
        return _rebuilt(self._outline, iter(self._tensors))

    def differentiate(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """`parameters` are those that the loss may use directly, such as a temperature: on one worker alone."""
        inputs = [tensor for tensor in self._tensors if tensor.requires_grad]
        if loss.requires_grad and (inputs or parameters):
            found = iter(torch.autograd.grad(loss, [*inputs, *parameters], allow_unused=True))
            self._gradients = [next(found) if tensor.requires_grad else None for tensor in self._tensors]
            self._direct = list(zip(parameters, found, strict=True))

    def surrogate(self, encoding: Encoding | None) -> Tensor:
        """For this worker's next micro-batch: a number whose gradient is that micro-batch's part of the loss's."""
        pairs, self._direct = self._direct, []
        for index, tensor in enumerate(encoding.tensors if encoding else ()):
            start, gradient = self._starts[index], self._gradients[index]
            self._starts[index] += len(tensor)
            if gradient is not None:
                pairs.append((tensor, gradient[start : start + len(tensor)].to(tensor.device)))
        terms = [(one * gradient).sum().double() for one, gradient in pairs if gradient is not None]
        return sum(terms, torch.zeros(()))


def _gather_rows(group: Group, parts: Sequence[Tensor], rows: Sequence[int], empty: Tensor) -> Tensor:
    if group.size == 1 or not max(rows) * math.prod(empty.shape[1:]):
        return torch.cat([empty, *parts]) if group.size == 1 else empty.new_empty((sum(rows), *empty.shape[1:]))
    padded = torch.cat([*parts, empty.new_zeros((max(rows) - rows[group.rank], *empty.shape[1:]))]).contiguous()
    everyone = group.start_gather(padded.view(-1).view(torch.uint8))
    group.wait()
    return torch.cat(
        [one.view(empty.dtype).view(padded.shape)[:count] for one, count in zip(everyone, rows, strict=True)]
    )


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor) and value.dim() and value.layout == torch.strided:
        tensors.append(value)
        return "tensor"
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _outline(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [getattr(value, "_fields", isinstance(value, list)), [_outline(item, tensors) for item in value]]
    found = "a single number" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise Refusal(
        f"encode must return tensors with a row for each sample, or a tuple or dict of them. It gave {found}."
    )


def _rebuilt(outline: Any, tensors: Iterator[Tensor]) -> Any:
    match outline:
        case dict():
            return {key: _rebuilt(item, tensors) for key, item in outline.items()}
        case [bool(is_list), items]:
            return (list if is_list else tuple)([_rebuilt(item, tensors) for item in items])
        case [fields, items]:
            return collections.namedtuple("Encoded", fields)(*[_rebuilt(item, tensors) for item in items])
    return next(tensors)
