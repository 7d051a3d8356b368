"""Gives the job's state to the workers that lack it.

Large tensors go straight from one worker's memory into another's, and a receiver draws them from several peers at once.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from steadystep.training.base.device import await_copies
from steadystep.training.base.errors import GroupBroken
from steadystep.training.base.memory_layout import dense_strides, memory_of
from steadystep.training.comm.group import Group, P2POp
from steadystep.training.state.frozen import Frozen, Place, put_back
from steadystep.training.state.serialization import dtype_named, flatten_state, identity, unflatten_state
from steadystep.training.state.training_state import RECENT_LINES, TrainingState

_SMALL_BYTES = 2**16  # smaller tensors travel together, since each message has its cost
_BYTES_AT_ONCE = 2**28  # bounds what a GPU worker holds on the host
_MOST_SENDERS = 4  # to one receiver
# What the loop's body cannot have made different on one worker.
_ALIKE_ON_ALL = tuple(json.dumps(["'parts'", repr(part)])[:-1] for part in ("model", "optimizer"))


@dataclass(frozen=True)
class TransferRoles:
    source: int
    holders: Sequence[int]  # those at the source's step, and the source itself
    receivers: Sequence[int]


@dataclass(frozen=True)
class _TensorSpec:
    name: str
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # with no gap and no overlap

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize

    def new(self, *, pinned: bool = False) -> torch.Tensor:
        dtype = dtype_named(self.dtype)
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device="cpu", pin_memory=pinned)

    def taken_from(self, spare: list[torch.Tensor]) -> torch.Tensor:
        index = next((i for i, tensor in enumerate(spare) if tensor.nbytes == self.size and self.fits(tensor)), None)
        return self.new() if index is None else spare.pop(index)

    def fits(self, tensor: torch.Tensor) -> bool:
        return list(tensor.shape) == self.shape and (str(tensor.dtype), list(tensor.stride())) == (
            self.dtype,
            self.strides,
        )

    def bytes_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the host. They are the tensor's own if it lies there as the spec says. From a GPU, await them."""
        if not (tensor.is_cpu and self.fits(tensor)):
            tensor = self.new(pinned=tensor.is_cuda).copy_(tensor, non_blocking=tensor.is_cuda)
        return memory_of(tensor)


def transfer(group: Group, roles: TransferRoles, state: TrainingState) -> None:
    """Collective."""
    frozen = state.frozen.find() if group.rank == roles.source or group.rank in roles.receivers else {}
    held = _held_by_receivers(group, roles, frozen)
    outline, own = flatten_state(state.snapshot(copy_tensors=False, frozen=frozen, without=held))
    text = None
    if group.rank == roles.source:
        layouts = [(name, str(one.dtype), one.shape, dense_strides(one)) for name, one in own.items()]
        lines = list(itertools.islice(reversed(state.recent_lines), RECENT_LINES))[::-1]
        header = [outline, layouts, lines, state.concluding, state.left_loop, state.run_id]
        text = memoryview(bytearray(json.dumps(header).encode()))
    outline, layouts, lines, concluding, left_loop, run_id = json.loads(
        bytes(group.broadcast_bytes(text, roles.source))
    )
    specs = [_TensorSpec(*layout) for layout in layouts]
    if group.rank not in roles.receivers:
        _send(group, roles, specs, own)
        return

    spare, state.spare, state.is_current = state.spare, [], False
    state.is_as_built = False
    weights = {identity(parameter) for parameter in state.parameters}
    try:
        tensors = _receive(
            group, roles, specs, {name: one for name, one in own.items() if identity(one) in weights}, spare
        )
    except GroupBroken:
        for parameter in state.parameters:  # a peer that was only frozen may yet write to where they lay
            parameter.data = parameter.data.clone()
        raise
    put_back(snapshot := unflatten_state(outline, tensors), {place: frozen[place] for place in held})
    state.load(snapshot)
    state.recent_lines.clear()
    state.recent_lines.extend(map(tuple, lines))
    state.concluding, state.left_loop, state.run_id, state.is_current = concluding, left_loop, run_id, True


def _held_by_receivers(group: Group, roles: TransferRoles, own: Frozen) -> list[Place]:
    """The source's frozen parameters that need not travel."""
    offer = json.dumps(list(own)).encode() if group.rank == roles.source else b""
    if not (offered := list(map(tuple, json.loads(group.gather_bytes(offer)[roles.source])))):
        return []
    lacks = torch.tensor([group.rank in roles.receivers and place not in own for place in offered])
    return [
        place for place, is_wanted in zip(offered, group.gather(lacks).any(0).tolist(), strict=True) if not is_wanted
    ]


def _send(group: Group, roles: TransferRoles, specs: Sequence[_TensorSpec], own: Mapping[str, torch.Tensor]) -> None:
    gpus = {tensor.device for tensor in own.values() if tensor.is_cuda}
    if group.rank == roles.source and (small := _small(specs)):
        pieces = [spec.bytes_of(own[spec.name]) for spec in small]
        await_copies(gpus)
        bundle = torch.cat(pieces)
        group.send_and_receive([P2POp(bundle, receiver, 0) for receiver in roles.receivers], [])
    for batch in _batches(roles, specs):
        operations = []
        for tag, spec, senders in batch:
            if receivers := [receiver for receiver, sender in senders.items() if sender == group.rank]:
                data = spec.bytes_of(own[spec.name])
                operations += [P2POp(data, receiver, tag) for receiver in receivers]
        await_copies(gpus)
        group.send_and_receive(operations, [])


def _receive(
    group: Group,
    roles: TransferRoles,
    specs: Sequence[_TensorSpec],
    weights: Mapping[str, torch.Tensor],
    spare: list[torch.Tensor],
) -> dict[str, torch.Tensor]:
    tensors = {}
    if small := _small(specs):
        bundle = torch.empty(sum(spec.size for spec in small), dtype=torch.uint8)
        group.send_and_receive([], [P2POp(bundle, roles.source, 0)])
        for spec, part in zip(small, bundle.split([spec.size for spec in small]), strict=True):
            tensors[spec.name] = spec.new()
            spec.bytes_of(tensors[spec.name]).copy_(part)
    for batch in _batches(roles, specs):
        operations = []
        for tag, spec, senders in batch:
            weight = weights.get(spec.name)
            if weight is not None and weight.is_cuda:
                tensors[spec.name] = spec.new(pinned=True)
            else:
                tensors[spec.name] = weight if weight is not None and spec.fits(weight) else spec.taken_from(spare)
            operations.append(P2POp(spec.bytes_of(tensors[spec.name]), senders[group.rank], tag))
        group.send_and_receive([], operations)
        for _, spec, _ in batch:
            if (weight := weights.get(spec.name)) is not None and weight.is_cuda:
                tensors[spec.name] = weight.copy_(tensors[spec.name], non_blocking=True)  # while the next batch comes
    return tensors | {spec.name: spec.new() for spec in specs if not spec.size}


def _small(specs: Sequence[_TensorSpec]) -> list[_TensorSpec]:
    return [spec for spec in specs if 0 < spec.size < _SMALL_BYTES]


def _batches(
    roles: TransferRoles, specs: Sequence[_TensorSpec]
) -> Iterator[list[tuple[int, _TensorSpec, dict[int, int]]]]:
    """The large tensors, each with a tag and with its sender by receiver. All workers work out the same."""
    batch, size = [], 0
    loads = [0] * min(_MOST_SENDERS, len(roles.holders))
    for tag, spec in enumerate(specs, start=1):
        if spec.size < _SMALL_BYTES:
            continue
        lane = loads.index(min(loads))
        loads[lane] += spec.size
        senders = {
            receiver: roles.holders[(turn * len(loads) + lane) % len(roles.holders)]
            for turn, receiver in enumerate(roles.receivers)
        }
        batch.append(
            (tag, spec, senders if spec.name.startswith(_ALIKE_ON_ALL) else dict.fromkeys(senders, roles.source))
        )
        if (size := size + spec.size) >= _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch
