"""Under `Full`: puts a model and its optimizer under torch's FSDP2."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from steadystep.contract import env
from steadystep.contract.messages import Report
from steadystep.training.base import torch_private
from steadystep.training.base.dtensors import is_dtensor
from steadystep.training.base.errors import Refusal
from steadystep.training.base.options import RunOptions
from steadystep.training.link.relaunch import RelaunchLink
from steadystep.training.link.reporter import log
from steadystep.training.optim.several import JointOptimizer, members_of
from steadystep.training.sharding import fitting

# Before it, FSDP2 and DTensor can go wrong in silence: in 2.8, gloo gives the sum where the mean was asked for.
OLDEST_TORCH = "2.10"
EMPTY_UNDER_FULL = "The collate function left nothing of a micro-batch. Under sharding Full, each needs a sample."


def check_job(options: RunOptions, unsupported: Mapping[str, object]) -> None:
    """`unsupported` has what the script has asked for, by the words for it."""
    if torch.__version__ < OLDEST_TORCH:
        raise Refusal(f"sharding Full needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}.")
    if env.SETTINGS in os.environ and options.job.resize_strategy == "InPlace":
        raise Refusal("spec.resizeStrategy: sharding Full needs Relaunch, since FSDP2 cannot change its size in place.")
    if env.AGENT in os.environ and not options.job.shared_output:
        raise Refusal("spec.checkpoint: sharding Full needs claimName or uri, since it resizes through a checkpoint.")
    asked = {"Bitwise": options.experiment.bitwise, "an adaptive batch": options.experiment.adaptive} | dict(
        unsupported
    )
    if name := next((name for name, value in asked.items() if value), None):
        raise Refusal(f"sharding Full does not go with {name}. Leave that out, or use sharding Optimizer.")


def shard(model: nn.Module, optimizer: torch.optim.Optimizer | None, device: torch.device) -> None:
    """Collective, and in place. A model that the script has sharded itself is left so."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch_private.uncompiled(model)
    before = dict(model.named_parameters())
    if is_sharded := any(map(is_dtensor, before.values())):
        _check_sharded(before)
    _check_trainable(before, optimizer)
    _connect(device)
    _await_room(model, optimizer, device)
    if is_sharded:
        return
    for tensor in (*before.values(), *model.buffers()):  # all begin with the main worker's, as without sharding
        dist.broadcast(on_device := tensor.data.to(device).contiguous(), 0)
        tensor.data.copy_(on_device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    for unit in (*_blocks(model, uses), model):
        unit.register_forward_hook(_copy_view)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    sharded = {id(before[name]): one for name, one in model.named_parameters()}
    for group in optimizer.param_groups if optimizer else ():
        group["params"][:] = [sharded[id(one)] for one in group["params"]]
    if isinstance(optimizer, JointOptimizer):
        optimizer.note_parameters()
    for replaced in before.values():  # whoever still refers to one would silently see it stand still
        replaced.data = replaced.new_empty(0)


def check_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """A checkpoint is cut up by the parameters' rows."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.dim() and value.shape != parameter.shape:
                problem = f"{type(optimizer).__name__}, whose {key} does not have its parameter's shape"
                raise Refusal(f"sharding Full does not go with {problem}. Use AdamW or SGD, or sharding Optimizer.")


def _check_sharded(parameters: dict[str, Any]) -> None:
    for name, one in parameters.items():
        by_rows = is_dtensor(one) and len(one.placements) == 1 and one.placements[0].is_shard(0)
        if not by_rows or one.device_mesh.size() != dist.get_world_size():
            raise Refusal(f"sharding Full needs every parameter cut by rows over all workers, and {name} is not.")


def _check_trainable(parameters: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer | None) -> None:
    if name := next((name for name, one in parameters.items() if not one.dim() or one.is_meta), None):
        remedy = "call fully_shard and fill it first" if parameters[name].is_meta else "give it the shape (1,)"
        raise Refusal(f"sharding Full cannot cut up {name}, which is a scalar or has no memory yet: {remedy}.")
    if name := next((name for name, one in parameters.items() if torch_private.has_gradient_hooks(one)), None):
        raise Refusal(f"sharding Full does not go with hooks on parameters, and {name} has one.")
    known = set(map(id, parameters.values()))
    if optimizer and any(id(one) not in known for group in optimizer.param_groups for one in group["params"]):
        raise Refusal("sharding Full does not go with an optimizer that trains parameters outside the model.")
    if optimizer and any(isinstance(one, torch.optim.Adafactor) for one in members_of(optimizer)):
        raise Refusal("sharding Full does not go with Adafactor, which needs whole matrices. Use sharding Optimizer.")
    if optimizer and optimizer.state:
        raise Refusal(f"sharding Full does not go with a {type(optimizer).__name__} that has state before training.")


def _connect(device: torch.device) -> None:
    if not dist.is_initialized():
        alone = {} if "MASTER_ADDR" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        start: Callable[..., None] = dist.init_process_group
        start("nccl" if device.type == "cuda" else "gloo", **alone)


def _await_room(model: nn.Module, optimizer: torch.optim.Optimizer | None, device: torch.device) -> None:
    """The launch before this one has saved. So at a size that is too small, the job only has to wait."""
    dist.all_reduce(least := torch.tensor([fitting.memory_of_worker(device)], device=device), dist.ReduceOp.MIN)
    size, workers = (
        fitting.size_of(model.parameters(), fitting.moments_of(optimizer) if optimizer else 0),
        dist.get_world_size(),
    )
    if not (problem := fitting.shortage(workers, size.for_each_worker("Full", workers), int(least))):
        return
    if env.LAUNCH not in os.environ:
        raise Refusal(f"{problem} Use more workers.")
    link = RelaunchLink()
    if not dist.get_rank():
        log.warning("steadystep: %s The job waits for more workers.", problem)
    link.update(Report(phase="holding", does_not_fit=problem))
    link.wait_for_generation(link.report.generation, math.inf)
    link.update(Report(does_not_fit=None))
    link.leave()


def _copy_view(module: nn.Module, inputs: object, output: object) -> torch.Tensor | None:
    """An operation in place on a view would drop the hook by which FSDP2 gathers the weights for the backward pass."""
    if isinstance(output, torch.Tensor) and output.requires_grad and torch_private.is_view(output):
        return output.clone()
    return None


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The members of its lists of layers, each of which is gathered by itself. Tied weights stay with the root."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
        own = Counter(id(one) for _, one in child.named_parameters(remove_duplicate=False))
        if is_block and own and all(uses[key] == times for key, times in own.items()):
            yield child
        else:
            yield from _blocks(child, uses)
