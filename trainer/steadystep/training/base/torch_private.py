"""Every use of a name that torch keeps private, so that a new release of torch can break only this file."""

from collections import OrderedDict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.nn.modules import batchnorm

BatchNorm, NormWithStatistics = batchnorm._BatchNorm, batchnorm._NormBase
add_each, multiply_each = torch._foreach_add_, torch._foreach_mul_  # in place, with one kernel for many tensors
AllgatherOptions, ErrorType = c10d.AllgatherOptions, c10d.ErrorType
work_from_future = c10d._create_work_from_future  # type: ignore[attr-defined]
default_store = dist.distributed_c10d._get_default_store
norm_of_each = torch._foreach_norm


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def is_compiled(module: nn.Module) -> bool:
    return uncompiled(module) is not module or module._compiled_call_impl is not None


def mark_batch_dynamic(tensor: torch.Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def own_members(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Its parameters, buffers and children by name: the dicts themselves, which are quick to read and to put back."""
    return module._parameters, module._buffers, module._modules


def times_changed(tensor: torch.Tensor) -> int:
    """In place. Changes through `.data` are not counted."""
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def without_hooks(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its attributes, but for its hooks and the wrapper that a scheduler has put around its `step`."""
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}
    return own | {name: {} for name in own if name.startswith("_optimizer_") and name.endswith("_hooks")}


def layer_versions(state_dict: object) -> Any:
    """What a module's state_dict carries beside its items, or None."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: object, versions: Any) -> None:
    if versions is not None and isinstance(state_dict, OrderedDict):
        vars(state_dict)["_metadata"] = versions


def has_inner_backward(loss: torch.Tensor) -> bool:
    """Whether reentrant activation checkpointing hides parameters from the loss's graph, or may do so."""
    pending, seen = [loss.grad_fn], set[object]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            # Nodes that Python has seen are freed by recursion, so too many would overflow the stack.
            if node.name() == "CheckpointFunctionBackward" or len(seen) == 20_000:
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False


def dismantle(ddp: Any) -> None:
    """Frees a DDP wrapper's buckets now. It refers to itself, so they would stay until a garbage collection."""
    ddp._remove_autograd_hooks()
    vars(ddp).clear()


def gloo_options(host: str, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
    return options


def nccl_options(timeout: timedelta) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options
