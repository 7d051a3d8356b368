"""BatchNorm's running statistics under Bitwise: as if one worker had made all of a step's micro-batches in order.

Each starts from the step's first values r, and moves them by d. With momentum m, micro-batches 0..n-1 made one after
another would end on r + sum(d[i] * (1 - m) ** (n - 1 - i)). Each worker can weigh its own terms of that sum.
"""

import torch

from steadystep.training.base import torch_private
from steadystep.training.reduction.buffers import Buffers

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        position = {(id(module), name): index for index, (module, name) in enumerate(buffers.slots)}
        self._layers = [
            (module, [position[id(module), name] for name in _NAMES])
            for module, name in buffers.slots
            if isinstance(module, torch_private.NormWithStatistics) and name == _NAMES[-1]
        ]
        now = buffers.now
        self._lengths = [now[index].numel() for _, indexes in self._layers for index in indexes]
        self.length = sum(self._lengths)

    def term(self, number: int, micro_batches: int) -> torch.Tensor:
        """The weighed change that the micro-batch just made."""
        before, now, parts = self._buffers.before, self._buffers.now, []
        for layer, indexes in self._layers:
            mean, variance, calls = (now[index].double() - before[index].double() for index in indexes)
            if layer.momentum is None:  # a plain average over all batches so far
                seen = before[indexes[-1]].double()
                weight = (seen + calls) / (seen + calls * micro_batches).clamp(min=1)
            else:
                weight = (1 - layer.momentum) ** (calls.clamp(min=1) * (micro_batches - 1 - number))
            parts += [mean * weight, variance * weight, calls.reshape(1)]
        return torch.cat(parts)

    def install(self, total: torch.Tensor) -> None:
        before, now = self._buffers.before, self._buffers.now
        indexes = [index for _, own in self._layers for index in own]
        for index, change in zip(indexes, total.split(self._lengths), strict=True):
            now[index].copy_(before[index].double() + change.view_as(now[index]))
