"""Sums up the weights and the optimizer's state in numbers that workers can compare."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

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

    def sums_for_step(self, step: int) -> list[torch.Tensor]:
        """Small tensors, for `of_sums` once they are on the host."""
        return self._sums(self._tensors_of(self.parts[step % len(self.parts)]))

    def of_sums(self, sums: Sequence[torch.Tensor]) -> float:
        if self.mixed_hardware:
            total = math.hypot(*(norm for norms in sums for norm in norms.tolist()))
            return total if math.isfinite(total) else 1e300
        return _crc(sums)

    def of_part(self, names: Sequence[str]) -> float:
        return self._digest(self._tensors_of(names))

    def by_tensor(self, names: Sequence[str]) -> dict[str, float]:
        return {title: self._digest([tensor]) for name in names for title, tensor in self._state.tensors_of(name)}

    def _tensors_of(self, names: Sequence[str]) -> list[torch.Tensor]:
        return [tensor for name in names for _, tensor in self._state.tensors_of(name)]

    def _digest(self, tensors: Iterable[torch.Tensor]) -> float:
        return self.of_sums([piece.cpu() for piece in self._sums(tensors)])

    def _sums(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return _for_each_device(tensors, _norm if self.mixed_hardware else _row_sums)


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    return _crc(piece.cpu() for piece in _for_each_device(tensors, _row_sums))


def _crc(pieces: Iterable[torch.Tensor]) -> int:
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece.numpy().data, total)
    return total


def _for_each_device(
    tensors: Iterable[torch.Tensor], sum_up: Callable[[torch.Tensor], list[torch.Tensor]]
) -> list[torch.Tensor]:
    pieces: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        pieces[tensor.device] += sum_up(tensor if tensor.layout == torch.strided else tensor.to_dense())
    return [torch.cat(same) for same in pieces.values() if same]


def _row_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Bytes in which any one changed word shows. A large tensor is summed where it lies, at the speed of memory."""
    if not tensor.numel():
        return []
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if tensor.nbytes <= _SMALL_BYTES:
        return [data]
    data = data.clone() if data.storage_offset() % 4 else data
    whole = tensor.nbytes - tensor.nbytes % _ROW
    sums = data[:whole].view(torch.int32).view(-1, _ROW // 4).sum(dim=1, dtype=torch.int32)
    return [sums.view(torch.uint8), data[whole:]]


def _norm(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not (tensor.is_floating_point() and tensor.dim()):
        return []  # a counter such as Adam's step would drown all else
    return [torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).reshape(1)]
