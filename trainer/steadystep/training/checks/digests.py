"""Sums up the weights and the optimizer's state in numbers that workers can compare."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from steadystep.training.state.training_state import TrainingState

_MOST_PARTS = 64
_PART_BYTES, _PART_PARAMETERS = 2**15, 16  # a state within both is compared whole at every step
_ROW = 251 * 4  # bytes. An odd number of words, or negating a whole tensor would leave the rows' sums as they were
_SMALL_BYTES = 2**14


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

    def of_step(self, step: int) -> float:
        return self.of_part(self.parts[step % len(self.parts)])

    def of_part(self, names: Sequence[str]) -> float:
        return self._digest(tensor for name in names for _, tensor in self._state.tensors_of(name))

    def by_tensor(self, names: Sequence[str]) -> dict[str, float]:
        return {title: self._digest([tensor]) for name in names for title, tensor in self._state.tensors_of(name)}

    def _digest(self, tensors: Iterable[torch.Tensor]) -> float:
        dense = [tensor if tensor.layout == torch.strided else tensor.to_dense() for tensor in tensors]
        return _norm(dense) if self.mixed_hardware else checksum(dense)


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """A large tensor is first summed row by row where it lies, at the speed of memory. Any one changed word shows."""
    pieces = defaultdict(list)
    for tensor in tensors:
        data = tensor.contiguous().view(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)
        if len(data) > _SMALL_BYTES:
            data = data.clone() if data.storage_offset() % 4 else data
            whole = len(data) - len(data) % _ROW
            sums = data[:whole].view(torch.int32).view(-1, _ROW // 4).sum(dim=1, dtype=torch.int32)
            pieces[data.device].append(sums.view(torch.uint8))
            data = data[whole:]
        pieces[data.device].append(data)
    total = 0
    for same in pieces.values():
        total = zlib.crc32(torch.cat(same).cpu().numpy().data, total)
    return total


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    # Without counters such as Adam's step, which would drown all else.
    norms = [
        torch.linalg.vector_norm(one, dtype=torch.promote_types(one.dtype, torch.float32))
        for one in tensors
        if one.is_floating_point() and one.dim()
    ]
    total = math.hypot(*map(float, norms))
    return total if math.isfinite(total) else 1e300
