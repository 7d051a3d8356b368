"""Under `Full`: FSDP2 sums each micro-batch's gradient itself, during the backward pass."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from steadystep.contract.batch import BatchPlan
from steadystep.training.base import torch_private
from steadystep.training.base.dtensors import local_part
from steadystep.training.base.errors import Refusal
from steadystep.training.comm.group import Group
from steadystep.training.reduction.buffers import Buffers
from steadystep.training.reduction.used_layers import UsedLayers


def whole_norms(gradients: Sequence[torch.Tensor], group: Group) -> list[torch.Tensor]:
    """Collective. Each stands in for its gradient in the vote: it has the same norm, and is finite if that is."""
    if not gradients:
        return []
    own = torch.stack(torch_private.norm_of_each([local_part(one) for one in gradients], 2, dtype=torch.float64)).cpu()
    return list(group.gather(own).square().sum(0).sqrt().to(gradients[0].device).split(1))


def silenced(loss: torch.Tensor) -> torch.Tensor:
    """Zero, with a backward pass that gives only zeros. A factor of 0 alone would let through the NaN of 0 / 0."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(lambda given, _: tuple(None if one is None else torch.zeros_like(one) for one in given))
            pending += [following for following, _ in node.next_functions]
    return loss.reshape(()).nan_to_num() * 0


class FsdpReduction:
    def __init__(self, parameters: Sequence[nn.Parameter], buffers: Buffers, used_layers: UsedLayers) -> None:
        self._parameters, self._buffers, self._used_layers = parameters, buffers, used_layers
        self._norms: dict[int, torch.Tensor] = {}

    def begin(self, group: Group, plan: BatchPlan) -> None:
        self._group = group

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        if not loss.requires_grad:
            raise Refusal("Under sharding Full, the loss of every micro-batch must come from the model.")
        torch.autograd.backward(loss * self._group.size)  # it takes the workers' mean

    def finish(self) -> list[bool]:
        self._used_layers.compare(self._group)
        gradients = {id(one): one.grad for one in self._parameters if one.grad is not None}
        self._buffers.start_sharing(self._group, source=0)
        self._group.wait()
        self._norms = dict(zip(gradients, whole_norms(list(gradients.values()), self._group), strict=True))
        return [id(one) in gradients for one in self._parameters]

    def sums(self) -> Mapping[int, torch.Tensor]:
        return self._norms

    def install(self, used: Sequence[bool]) -> None:
        self._buffers.take_shared()

    def discard(self) -> None:
        self._norms = {}
