"""Under `Full`: sees that all workers use the same layers. FSDP2 would mix up two of one shape without a word."""

import functools
import zlib

import torch
from torch import nn

from steadystep.training.base.dtensors import is_dtensor, is_fsdp_unit
from steadystep.training.base.errors import Refusal
from steadystep.training.comm.group import Group


class UsedLayers:
    """A digest of the order in which weights were gathered and gradients summed."""

    def __init__(self, model: nn.Module) -> None:
        self._digest = 0
        units = [(name, one) for name, one in model.named_modules() if is_fsdp_unit(one)]
        self._is_sharded = bool(units)
        note = torch.compiler.disable(self._note) if units else self._note
        for name, unit in units:
            unit.register_forward_pre_hook(functools.partial(note, name))
        for name, parameter in model.named_parameters():
            if is_dtensor(parameter) and parameter.is_floating_point():
                is_trained = parameter.requires_grad  # one that is frozen takes no hook, and may be trained later
                parameter.requires_grad_().register_post_accumulate_grad_hook(functools.partial(note, name))
                parameter.requires_grad_(is_trained)

    def compare(self, group: Group) -> None:
        """Collective."""
        if self._is_sharded and len(group.gather(torch.tensor([self._digest])).unique()) > 1:
            raise Refusal(
                "sharding Full does not go with micro-batches that use different layers, as with a head or an expert "
                "that the sample picks. Compute all of them and mask the results, or use sharding Optimizer."
            )

    def _note(self, name: str, *_: object) -> None:
        self._digest = zlib.crc32(f"{name},".encode(), self._digest)
