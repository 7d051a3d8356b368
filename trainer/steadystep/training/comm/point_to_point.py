"""Moves lists of tensors between workers, from where they lie to where they belong. Small ones travel together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from steadystep.training.comm.group import Group, P2POp

SMALL_BYTES = 2**16
_BYTES_AT_ONCE = 2**28  # bounds the copies that are made on the way

ByPeer = Mapping[int, Sequence[torch.Tensor]]
T = TypeVar("T")


def in_batches(sized: Iterable[tuple[T, int]], most: int = _BYTES_AT_ONCE) -> Iterator[list[T]]:
    """Each ends with the item that takes it to so many bytes."""
    batch, total = [], 0
    for item, size in sized:
        batch.append(item)
        if (total := total + size) >= most:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def exchange(group: Group, hops: Iterable[tuple[int, int, Sequence[torch.Tensor]]]) -> None:
    """Collective. Each hop has a sender, a receiver, and this worker's tensors if it is one of the two.

    Both must list them in one order, with the same sizes and kinds of device.
    """
    outgoing, incoming = (defaultdict[int, list[torch.Tensor]](list) for _ in range(2))
    for sender, receiver, own in hops:
        if group.rank == sender:
            outgoing[receiver] += own
        elif group.rank == receiver:
            incoming[sender] += own
    sends, receives, unpacked = [], [], []
    for peer, tensors in outgoing.items():
        messages = _messages([one for one in tensors if one.is_cpu])
        sends += [P2POp(_joined(parts), peer, tag) for tag, parts in enumerate(messages)]
    for peer, tensors in incoming.items():
        for tag, parts in enumerate(_messages([one for one in tensors if one.is_cpu])):
            receives.append(P2POp(memory := _joined(parts) if _is_in_place(parts) else _room_for(parts), peer, tag))
            unpacked += [] if _is_in_place(parts) else [(memory, parts)]
    group.send_and_receive(sends, receives)
    for memory, parts in unpacked:
        _take_apart(memory, parts)
    if group.device.type == "cuda":
        _exchange_on_devices(group, outgoing, incoming)


def broadcast(group: Group, tensors_from: ByPeer, *, keeps: Iterable[torch.Tensor]) -> None:
    """Collective. Each source's tensors replace everyone else's, but for those that a worker `keeps`."""
    kept, unpacked = set(map(id, keeps)), []
    for source, tensors in sorted(tensors_from.items()):
        for parts in _messages(tensors):
            is_direct = source == group.rank or (_is_in_place(parts) and id(parts[0]) not in kept)
            group.start_broadcast(memory := _joined(parts) if is_direct else _room_for(parts), source)
            unpacked += [] if is_direct else [(memory, parts)]
    group.wait()
    for memory, parts in unpacked:
        _take_apart(memory, parts, kept)


def _exchange_on_devices(group: Group, outgoing: ByPeer, incoming: ByPeer) -> None:
    """As one all-to-all, whose connections NCCL has made already."""
    sent, received = (
        [[one for one in side.get(peer, ()) if one.is_cuda and one.nbytes] for peer in range(group.size)]
        for side in (outgoing, incoming)
    )
    sizes_to, sizes_from = ([sum(one.nbytes for one in own) for own in side] for side in (sent, received))
    data, memory = (torch.empty(sum(side), dtype=torch.uint8, device=group.device) for side in (sizes_to, sizes_from))
    if parts := [_bytes_of(one) for own in sent for one in own]:
        torch.cat(parts, out=data)
    group.start_all_to_all(data, memory, sizes_to, sizes_from)
    group.wait()
    _take_apart(memory, [one for own in received for one in own])


def _messages(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    small = [one for one in tensors if 0 < one.nbytes < SMALL_BYTES]
    return [[one] for one in tensors if one.nbytes >= SMALL_BYTES] + ([small] if small else [])


def _is_in_place(parts: Sequence[torch.Tensor]) -> bool:
    return len(parts) == 1 and parts[0].is_contiguous()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its own memory, if it is contiguous."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return _bytes_of(parts[0]) if len(parts) == 1 else torch.cat([_bytes_of(one) for one in parts])


def _room_for(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.empty(sum(one.nbytes for one in parts), dtype=torch.uint8, device=parts[0].device)


def _take_apart(memory: torch.Tensor, parts: Sequence[torch.Tensor], kept: Iterable[int] = ()) -> None:
    for tensor, data in zip(parts, memory.split([one.nbytes for one in parts]), strict=False):
        if id(tensor) in kept:
            continue
        if tensor.is_contiguous():
            _bytes_of(tensor).copy_(data)
        else:
            tensor.detach().copy_(data.clone().view(tensor.dtype).view(tensor.shape))
