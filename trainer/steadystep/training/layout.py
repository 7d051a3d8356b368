"""How a tensor lies in memory."""

from collections.abc import Sequence

import torch


def dense_strides(tensor: torch.Tensor) -> Sequence[int]:
    """With no gap and no overlap, and in the tensor's own order, which may be channels-last."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's own bytes, in the order in which they lie."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
