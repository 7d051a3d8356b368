"""How a tensor lies in memory."""

from collections.abc import Iterable, Sequence

import torch

from steadystep.training.base.dtensors import is_dtensor


def dense_strides(tensor: torch.Tensor) -> Sequence[int]:
    """With no gap and no overlap, and in the tensor's own order, which may be channels-last."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's own bytes, in the order in which they lie."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def separate_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Autograd may give two parameters one gradient, as for `a.T + b.T`. What is added to one would reach both."""
    gradients = [(p, p.grad) for p in parameters if p.grad is not None and not is_dtensor(p)]
    dense = [(p, gradient) for p, gradient in gradients if gradient.layout == torch.strided]
    taken_until = 0
    for parameter, gradient in sorted(dense, key=lambda pair: pair[1].data_ptr()):
        if gradient.data_ptr() < taken_until:
            parameter.grad = gradient.clone()
        else:
            taken_until = gradient.data_ptr() + gradient.nbytes
