"""Rounding: torch DDP fills buckets during the last backward pass, and each is all-reduced as it fills."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steadystep.contract.batch import BatchPlan
from steadystep.training.base import torch_private
from steadystep.training.base.memory_layout import dense_strides, separate_gradients
from steadystep.training.comm.group import Group
from steadystep.training.reduction.buffers import Buffers

T = TypeVar("T")


class DdpReduction:
    """DDP itself belongs to a group of one. Its hook hands each bucket to the job's group of the moment.

    So a resize needs no new wrapper, and DDP never blocks on a peer: all waiting is done by Group, which can give up.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], buffers: Buffers, device: torch.device) -> None:
        self._parameters = parameters
        self._buffers = buffers
        self._holder = _ParameterHolder(parameters, device)
        self._solo = _GroupOfOne()
        self._ddp: DistributedDataParallel | None = None
        self._sums: dict[int, torch.Tensor] = {}  # by id of the parameter: its part of a bucket
        self._buckets_sent = 0
        self._complete = False
        self._has_made_a_step = False
        self._overlaps: bool | None = None  # the reduction with the backward pass; the first micro-batch decides

    def begin(self, group: Group, plan: BatchPlan) -> None:
        self._group = group
        self._buckets_sent = 0
        # A lone worker has nothing to reduce. Its first step uses DDP even so: a model that DDP rejects must fail then,
        # and not when the job grows.
        self._complete = group.size == 1 and self._has_made_a_step
        if self._complete:
            self.discard()
        elif self._ddp is None:
            self._wrap()

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        if self._overlaps is None and loss.requires_grad:
            self._overlaps = not torch_private.has_inner_backward(loss)  # or DDP would send buckets too soon
        if last and self._ddp and self._overlaps:
            self._reduce_during(self._ddp, loss)
        elif loss.requires_grad:
            torch.autograd.backward(loss)  # outside DDP's forward, gradients only accumulate
            separate_gradients(self._parameters)

    def finish(self) -> list[bool]:
        if not self._complete:
            # No sample, no overlap, or out of memory: the peers still expect this worker's remaining buckets.
            self._group.wait()
            self._reduce_during(self._ddp or self._wrap(), torch.zeros(()))
        self._buffers.start_sharing(self._group, source=0)
        self._group.wait()
        return [parameter.grad is not None for parameter in self._parameters]

    def sums(self) -> Mapping[int, torch.Tensor]:
        return self._sums or {id(one): one.grad for one in self._parameters if one.grad is not None}

    def install(self, used: Sequence[bool]) -> None:
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if is_used and parameter.grad is None:
                # DDP lays a gradient out like its parameter.
                parameter.grad = self._sums[id(parameter)].as_strided(parameter.shape, dense_strides(parameter))
        self._buffers.take_shared()
        self._has_made_a_step = True

    def discard(self) -> None:
        # DDP may be stuck halfway through a backward pass, and an abandoned all-reduce may still write to its buckets.
        if self._ddp:
            torch_private.dismantle(self._ddp)
        self._ddp, self._sums, self._holder.always.grad = None, {}, None

    def _reduce_during(self, ddp: DistributedDataParallel, loss: torch.Tensor) -> None:
        ddp(loss).backward()
        self._complete = True

    def _wrap(self) -> DistributedDataParallel:
        self._ddp = DistributedDataParallel(
            self._holder,
            process_group=self._solo,
            init_sync=False,
            # Also keeps DDP from rearranging its buckets, which each worker would do differently.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        self._ddp.register_comm_hook(self, _hand_over)
        return self._ddp

    def send(self, bucket: dist.GradBucket) -> None:
        if bucket.index() == self._buckets_sent:
            self._group.start_sum(bucket.buffer())
            self._buckets_sent += 1
        if len(self._sums) < len(self._parameters) + 2:
            self._sums.update(zip(map(id, bucket.parameters()), bucket.gradients(), strict=True))


def _hand_over(reduction: DdpReduction, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    reduction.send(bucket)
    # Gradients are views of the bucket, so the sum lands in them whenever it arrives.
    return _done(bucket.buffer())


class _ParameterHolder(nn.Module):
    """What DDP wraps, in place of the model: it owns the same parameters, and passes a finished loss through."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        like = parameters[0] if parameters else torch.empty(0, device=device)
        # One that is always used gives a worker without samples a backward pass. One that never is spares the user
        # DDP's advice to turn off find_unused_parameters.
        self.always = nn.Parameter(like.new_zeros(()))
        self.never = nn.Parameter(like.new_zeros(()))
        self.trained = nn.ParameterList(parameters)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        self.always.grad = None
        return loss + self.always * 0


class _GroupOfOne(dist.ProcessGroup):
    """For DDP's own tally of unused parameters. A real backend would cost a thread's round trip, or a communicator."""

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]

    def allreduce(self, tensors: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return torch_private.work_from_future(_done(tensors))

    def getBackendName(self) -> str:
        return "steadystep"


def _done(result: T) -> torch.futures.Future[T]:
    future: torch.futures.Future[T] = torch.futures.Future()
    future.set_result(result)
    return future
