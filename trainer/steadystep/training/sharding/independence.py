"""Under `Optimizer`: a trial of whether the optimizer updates each parameter from its own gradient and state alone."""

import copy

import torch
from torch import nn
from torch.optim import Optimizer

from steadystep.training.base import torch_private
from steadystep.training.base.errors import Refusal
from steadystep.training.data.seeding import generators_preserved, seed_generators
from steadystep.training.optim.several import is_torchs_own, members_of

_WIDTH, _MOST_PARAMETERS = 4, 8
_SCALES = (1.0, 1e3, 1e-3, 1.0)  # of the gradient, by step: a global norm may matter only above or below some limit


def check_independence(optimizer: Optimizer) -> None:
    """Two holders cannot always tell: if they hold the same parameters, they make the same mistake."""
    for member in members_of(optimizer):
        try:
            is_alike = is_torchs_own(member) or torch.equal(_trial(member, _MOST_PARAMETERS), _trial(member, 1))
        except Exception:  # it need not cope with such small parameters
            continue
        if not is_alike:
            raise Refusal(
                f"sharding Optimizer does not go with {type(member).__name__}, whose update of one parameter depends "
                "on the others. To clip by a global norm, use max_grad_norm."
            )


def _trial(optimizer: Optimizer, trained: int) -> torch.Tensor:
    """Steps a copy that has tiny parameters, of which so many get a gradient. Returns one that always does."""
    real = [one for group in optimizer.param_groups for one in group["params"]]
    with generators_preserved(real[0].device):
        seed_generators(0, real[0].device)
        tiny = {id(one): nn.Parameter(one.new_empty([min(n, _WIDTH) for n in one.shape]).normal_()) for one in real}
        gradients = {tiny[id(one)]: torch.randn_like(tiny[id(one)]) for one in real[:_MOST_PARAMETERS]}
        twin = object.__new__(type(optimizer))
        vars(twin).update(copy.deepcopy(torch_private.without_hooks(optimizer), {**tiny, id(optimizer): twin}))
        for group in twin.param_groups:
            group["lr"] = group["lr"] or 1e-3  # as at the start of a warm-up
        chosen = list(gradients)[-trained:]
        for scale in _SCALES:
            for parameter in chosen:
                parameter.grad = gradients[parameter] * scale
            twin.step()
    return chosen[-1].detach().nan_to_num()
