"""Lets a loader process send small tensors through its pipe.

torch shares each tensor's memory, whatever its size. That takes a socket and a handshake, or about a millisecond.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from steadystep.training.base.memory_layout import memory_of

_MOST_BYTES = 2**16


def send_small_tensors_inline() -> None:
    """For the whole of the calling process."""
    ForkingPickler.register(torch.Tensor, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not is_special and tensor.is_contiguous()
    if not (is_plain and 0 < tensor.nbytes <= _MOST_BYTES):
        return reduce_tensor(tensor)
    return _rebuild, (memory_of(tensor).numpy().tobytes(), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _rebuild(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    # In memory from torch's allocator: another alignment could choose another kernel, and change the last bits.
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    memory_of(tensor).numpy().data[:] = data
    return tensor
