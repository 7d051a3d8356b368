"""Checksums of tensors, made on their own devices at the speed of memory."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

_ROW = 251 * 4  # bytes. An odd number of words, or negating a whole tensor would leave the rows' sums as they were
_SMALL_BYTES = 2**14


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    return crc(piece.cpu() for piece in for_each_device(tensors, row_sums))


def crc(pieces: Iterable[torch.Tensor]) -> int:
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece.numpy().data, total)
    return total


def for_each_device(
    tensors: Iterable[torch.Tensor], sum_up: Callable[[torch.Tensor], list[torch.Tensor]]
) -> list[torch.Tensor]:
    pieces: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        pieces[tensor.device] += sum_up(tensor if tensor.layout == torch.strided else tensor.to_dense())
    return [torch.cat(same) for same in pieces.values() if same]


def row_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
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
