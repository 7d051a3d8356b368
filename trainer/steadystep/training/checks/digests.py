"""Sums up the weights and the optimizer's state in numbers that workers can compare."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import torch

from steadystep.training.base.checksums import checksum, crc, for_each_device, row_sums
from steadystep.training.state.training_state import TrainingState

_MOST_PARTS = 64
_PART_BYTES, _PART_PARAMETERS = 2**15, 16  # a state within both is compared whole at every step


class Digests:
    """On like hardware a digest is a checksum. On mixed hardware the updates round differently, so it is a norm."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        names = sorted(state.named_parameters)
        size = sum(parameter.nbytes for parameter in state.parameters)
        wanted = max(size // _PART_BYTES, len(names) // _PART_PARAMETERS)
        count = max(1, min(wanted, len(names), _MOST_PARTS))
        self.parts = [names[start::count] for start in range(count)]
        self.mixed_hardware = False  # once it has been, the last bits stay different

    @property
    def tolerance(self) -> float:
        if not self.mixed_hardware:
            return 0
        coarsest = max((torch.finfo(p.dtype).eps for p in self._state.parameters if p.is_floating_point()), default=0)
        return max(1e-3, 4 * coarsest)

    def sums_for_step(self, step: int) -> list[torch.Tensor]:
        """Small tensors, for `of_sums` once they are on the host."""
        # Under sharding a step replaces most weights by their holder's, and with them the trace of a fault.
        names = self._state.named_parameters if self._state.is_sharded else ()
        replaced = [name for name in sorted(names) if self._state.named_parameters[name].requires_grad]
        return self._sums(self._tensors_of(dict.fromkeys([*self.part_for(step), *replaced])))

    def part_for(self, step: int) -> Sequence[str]:
        return self.parts[step % len(self.parts)]

    def of_held(self, names: Sequence[str]) -> int:
        """Of the sharded state that this worker has of these parameters."""
        if self.mixed_hardware or not self._state.is_sharded:
            return 0
        held = (list(self._state.tensors_of(name))[1:] for name in names)
        return functools.reduce(operator.xor, (checksum(tensor for _, tensor in own) for own in held), 0)

    def of_sums(self, sums: Sequence[torch.Tensor]) -> float:
        if self.mixed_hardware:
            total = math.hypot(*(norm for norms in sums for norm in norms.tolist()))
            return total if math.isfinite(total) else 1e300
        return crc(sums)

    def of_part(self, names: Sequence[str]) -> float:
        return self._digest(self._tensors_of(names))

    def by_tensor(self, names: Sequence[str]) -> dict[str, float]:
        return {title: self._digest([tensor]) for name in names for title, tensor in self._state.tensors_of(name)}

    def _tensors_of(self, names: Iterable[str]) -> list[torch.Tensor]:
        """Those that every worker has."""
        most = 1 if self._state.is_sharded else None
        return [tensor for name in names for _, tensor in itertools.islice(self._state.tensors_of(name), most)]

    def _digest(self, tensors: Iterable[torch.Tensor]) -> float:
        return self.of_sums([piece.cpu() for piece in self._sums(tensors)])

    def _sums(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return for_each_device(tensors, _norm if self.mixed_hardware else row_sums)


def _norm(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not (tensor.is_floating_point() and tensor.dim()):
        return []  # a counter such as Adam's step would drown all else
    return [torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).reshape(1)]
