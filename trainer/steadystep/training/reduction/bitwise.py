"""Bitwise: each micro-batch's gradient is a leaf of one fixed tree."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from steadystep.contract.batch import BatchPlan
from steadystep.training.base.memory_layout import separate_gradients
from steadystep.training.comm.group import Group
from steadystep.training.reduction.buffers import Buffers
from steadystep.training.reduction.running_statistics import RunningStatistics
from steadystep.training.reduction.tree import ALIGNMENT, Subtree, TreeSum, Vector


class BitwiseReduction:
    def __init__(self, parameters: Sequence[nn.Parameter], buffers: Buffers, device: torch.device) -> None:
        self._parameters = parameters
        self._buffers = buffers
        self._statistics = RunningStatistics(buffers)
        self._by_type: dict[torch.dtype, list[nn.Parameter]] = {}
        for parameter in parameters:
            self._by_type.setdefault(parameter.dtype, []).append(parameter)
        self._trees = [TreeSum(same[0], [p.numel() for p in same]) for same in self._by_type.values()]
        if self._statistics.length:
            self._trees.append(TreeSum(torch.empty(0, dtype=torch.float64, device=device), [self._statistics.length]))
        self._totals: list[Sequence[torch.Tensor]] = []

    def begin(self, group: Group, plan: BatchPlan) -> None:
        self._group = group
        self._numbers_of = plan.micro_batch_numbers()
        self._own_numbers = iter(self._numbers_of[group.rank])
        self._used = [False] * len(self._parameters)
        self._totals = []

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        if loss.requires_grad:
            torch.autograd.backward(loss)
        number = next(self._own_numbers)
        leaves = [gradients_of(same) for same in self._by_type.values()]
        if self._statistics.length:
            leaves.append([self._statistics.term(number, self._numbers_of[-1].stop)])
        for tree, parts in zip(self._trees, leaves, strict=True):
            tree.add(Subtree(number, 1), parts)
        for index, parameter in enumerate(self._parameters):
            self._used[index] |= parameter.grad is not None
            parameter.grad = None
        if not last:
            self._buffers.restore()  # no micro-batch may depend on which ran before it on this worker

    def finish(self) -> list[bool]:
        # Buffers other than running statistics keep what the step's last micro-batch made of them.
        self._buffers.start_sharing(self._group, source=max(r for r, own in enumerate(self._numbers_of) if own))
        self._totals = [tree.across(self._group, self._numbers_of) for tree in self._trees]
        self._group.wait()
        return self._used

    def sums(self) -> Mapping[int, torch.Tensor]:
        owners = [*(parameter for same in self._by_type.values() for parameter in same), self._statistics]
        return dict(zip(map(id, owners), (part for total in self._totals for part in total), strict=False))

    def install(self, used: Sequence[bool]) -> None:
        wanted = {id(parameter) for parameter, is_used in zip(self._parameters, used, strict=True) if is_used}
        for same, total in zip(self._by_type.values(), self._totals, strict=False):
            for parameter, part in zip(same, total, strict=True):
                if id(parameter) in wanted:
                    parameter.grad = as_gradient_of(parameter, part)
        self._buffers.take_shared()
        if self._statistics.length:
            self._statistics.install(self._totals[-1][0])

    def discard(self) -> None:
        self._totals = []
        for tree in self._trees:
            tree.discard()


def as_gradient_of(parameter: nn.Parameter, flat: torch.Tensor) -> torch.Tensor:
    gradient = flat.view(parameter.shape)
    laid_out_alike = parameter.is_contiguous() and flat.storage_offset() * flat.itemsize % ALIGNMENT == 0
    return gradient if laid_out_alike else torch.empty_like(parameter).copy_(gradient)


def gradients_of(parameters: Sequence[nn.Parameter]) -> Vector:
    separate_gradients(parameters)
    return [p.new_zeros(p.numel()) if p.grad is None else p.grad.reshape(-1) for p in parameters]
