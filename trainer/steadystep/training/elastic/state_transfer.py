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

from steadystep.training.base.checksums import checksum
from steadystep.training.base.device import await_copies
from steadystep.training.base.errors import GroupBroken
from steadystep.training.base.memory_layout import dense_strides, memory_of
from steadystep.training.comm.group import Group, P2POp
from steadystep.training.comm.point_to_point import SMALL_BYTES, in_batches
from steadystep.training.elastic.routes import Wave
from steadystep.training.state.frozen import Frozen, Place, put_back
from steadystep.training.state.serialization import dtype_named, flatten_state, identity, unflatten_state
from steadystep.training.state.training_state import RECENT_LINES, TrainingState, without_shards

# What the loop's body cannot have made different on one worker.
_ALIKE_ON_ALL = tuple(json.dumps(["'parts'", repr(part)])[:-1] for part in ("model", "optimizer"))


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


class Transfer:
    def __init__(self, group: Group, state: TrainingState, *, compares: bool) -> None:
        """If it `compares`, the receivers have been preloaded, and only what differs from the source's is sent."""
        self._group, self._state, self._compares = group, state, compares
        self._checksums: dict[str, str] | None = None

    def make(self, wave: Wave) -> None:
        """Collective."""
        group, state = self._group, self._state
        is_source, is_receiver = group.rank == wave.source, group.rank in wave.senders
        frozen = state.frozen.find() if is_source or is_receiver else {}
        held = self._held_by_receivers(wave, frozen)
        snapshot = state.snapshot(copy_tensors=False, frozen=frozen, without=held)
        outline, own = flatten_state(
            without_shards(snapshot, state.sharded_weights()) if state.is_sharded else snapshot
        )
        text = None
        if is_source:
            layouts = [(name, str(one.dtype), one.shape, dense_strides(one)) for name, one in own.items()]
            lines = list(itertools.islice(reversed(state.recent_lines), RECENT_LINES))[::-1]
            header = [outline, layouts, lines, state.concluding, state.left_loop, state.run_id]
            text = memoryview(bytearray(json.dumps(header).encode()))
        alike = self._alike_on_all(wave, own)
        outline, layouts, lines, concluding, left_loop, run_id = json.loads(
            bytes(group.broadcast_bytes(text, wave.source))
        )
        specs = [_TensorSpec(*layout) for layout in layouts if layout[0] not in alike]
        if not is_receiver:
            self._send(wave, specs, own)
            return

        state.is_current = state.is_as_built = False
        weights = {identity(parameter) for parameter in state.parameters}
        try:
            tensors = self._receive(wave, specs, {name: one for name, one in own.items() if identity(one) in weights})
        except GroupBroken:
            state.move_weights()
            raise
        finally:
            state.spare.clear()
        snapshot = unflatten_state(outline, tensors | {name: own[name] for name in alike})
        put_back(snapshot, {place: frozen[place] for place in held})
        state.load(snapshot)
        state.recent_lines.clear()
        state.recent_lines.extend(map(tuple, lines))
        state.concluding, state.left_loop, state.run_id, state.is_current = concluding, left_loop, run_id, True

    def _held_by_receivers(self, wave: Wave, own: Frozen) -> list[Place]:
        """The source's frozen parameters that need not travel."""
        group = self._group
        offer = json.dumps(list(own)).encode() if group.rank == wave.source else b""
        if not (offered := list(map(tuple, json.loads(group.gather_bytes(offer)[wave.source])))):
            return []
        lacks = torch.tensor([group.rank in wave.senders and place not in own for place in offered])
        wanted = group.gather(lacks).any(0).tolist()
        return [place for place, is_wanted in zip(offered, wanted, strict=True) if not is_wanted]

    def _alike_on_all(self, wave: Wave, own: Mapping[str, torch.Tensor]) -> set[str]:
        """The large tensors that the receivers have as the source has them."""
        if not self._compares:
            return set()
        parties = (wave.source, *wave.senders)
        if self._group.rank in parties and self._checksums is None:
            large = {name: one for name, one in own.items() if one.nbytes >= SMALL_BYTES and _is_trained(name)}
            self._checksums = {name: f"{one.dtype}{one.shape}{checksum([one])}" for name, one in large.items()}
        texts = self._group.gather_bytes(json.dumps(self._checksums if self._group.rank in parties else {}).encode())
        first, *others = (json.loads(texts[rank]) for rank in parties)
        return {name for name, digest in first.items() if all(one.get(name) == digest for one in others)}

    def _send(self, wave: Wave, specs: Sequence[_TensorSpec], own: Mapping[str, torch.Tensor]) -> None:
        group, gpus = self._group, {tensor.device for tensor in own.values() if tensor.is_cuda}
        copying = [receiver for receiver, sender in wave.copies.items() if sender == group.rank]
        if copying and (small := _small(specs)):
            pieces = [spec.bytes_of(own[spec.name]) for spec in small]
            await_copies(gpus)
            bundle = torch.cat(pieces)
            group.send_and_receive([P2POp(bundle, receiver, 0) for receiver in copying], [])
        for batch in _batches(wave, specs):
            operations = []
            for tag, spec, senders in batch:
                if receivers := [receiver for receiver, sender in senders.items() if sender == group.rank]:
                    data = spec.bytes_of(own[spec.name])
                    operations += [P2POp(data, receiver, tag) for receiver in receivers]
            await_copies(gpus)
            group.send_and_receive(operations, [])

    def _receive(
        self, wave: Wave, specs: Sequence[_TensorSpec], weights: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        group, tensors = self._group, {}
        if small := _small(specs):
            bundle = torch.empty(sum(spec.size for spec in small), dtype=torch.uint8)
            group.send_and_receive([], [P2POp(bundle, wave.copies[group.rank], 0)])
            for spec, part in zip(small, bundle.split([spec.size for spec in small]), strict=True):
                tensors[spec.name] = spec.new()
                memory_of(tensors[spec.name]).copy_(part)
        for batch in _batches(wave, specs):
            operations = []
            for tag, spec, senders in batch:
                weight = weights.get(spec.name)
                if weight is not None and weight.is_cuda:
                    tensors[spec.name] = spec.new(pinned=True)
                elif weight is not None and spec.fits(weight):
                    tensors[spec.name] = weight
                else:
                    tensors[spec.name] = self._state.spare_like(spec.new())
                operations.append(P2POp(spec.bytes_of(tensors[spec.name]), senders[group.rank], tag))
            group.send_and_receive([], operations)
            for _, spec, _ in batch:
                if (weight := weights.get(spec.name)) is not None and weight.is_cuda:
                    tensors[spec.name] = weight.copy_(tensors[spec.name], non_blocking=True)  # while the next comes
        return tensors | {spec.name: spec.new() for spec in specs if not spec.size}


def _is_trained(name: str) -> bool:
    return name.startswith(_ALIKE_ON_ALL)


def _small(specs: Sequence[_TensorSpec]) -> list[_TensorSpec]:
    return [spec for spec in specs if 0 < spec.size < SMALL_BYTES]


def _batches(wave: Wave, specs: Sequence[_TensorSpec]) -> Iterator[list[tuple[int, _TensorSpec, Mapping[int, int]]]]:
    """The large tensors, each with a tag and with its sender by receiver. All workers work out the same."""
    routed, loads = [], [0] * max(map(len, wave.senders.values()))
    for tag, spec in enumerate(specs, start=1):
        if spec.size >= SMALL_BYTES:
            lane = loads.index(min(loads))
            loads[lane] += spec.size
            senders = {receiver: own[lane] for receiver, own in wave.senders.items()}
            routed.append(((tag, spec, senders if _is_trained(spec.name) else wave.copies), spec.size))
    return in_batches(routed)
