"""A sum over numbered leaves whose rounding does not depend on which worker holds which leaf.

The leaves are added along one binary tree, fixed by their numbers. A worker sums the whole subtrees within its run of
leaves. Each worker then finishes the tree for one slice of the vector, and all gather the slices.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch

from steadystep.training.base import torch_private
from steadystep.training.comm.group import Group

# A GPU's kernels add up in another order where a tensor starts unevenly. So each piece starts as one of its own would.
ALIGNMENT = 512  # bytes

Vector = list[torch.Tensor]  # in flat pieces, which are joined only to be sent


class Subtree(NamedTuple):
    start: int
    width: int  # a power of two that divides start


def subtrees(leaves: range) -> list[Subtree]:
    """The largest subtrees that cover a run of leaves."""
    found, start = [], leaves.start
    while start < leaves.stop:
        width = 1 << (leaves.stop - start).bit_length() - 1
        width = min(width, start & -start or width)
        found.append(Subtree(start, width))
        start += width
    return found


class PartialSums:
    """The sums of whole subtrees, each joined with its neighbour as soon as it has one."""

    def __init__(self) -> None:
        self._stack: list[tuple[Subtree, Vector]] = []

    def add(self, subtree: Subtree, vector: Vector) -> None:
        """Subtrees must come from left to right. Takes ownership of the vector."""
        while self._stack and self._stack[-1][0].width == subtree.width and subtree.start // subtree.width % 2:
            left, total = self._stack.pop()
            torch_private.add_each(total, vector)
            subtree, vector = Subtree(left.start, 2 * left.width), total
        self._stack.append((subtree, vector))

    def take(self) -> list[Vector]:
        """All of them, from left to right."""
        taken, self._stack = self._stack, []
        return [vector for _, vector in taken]

    def root(self) -> Vector:
        _, total = self._stack.pop()
        while self._stack:
            total, right = self._stack.pop()[1], total
            torch_private.add_each(total, right)
        return total


class TreeSum(PartialSums):
    """Serves step after step. A step's sum is valid until the next step's `across`."""

    def __init__(self, like: torch.Tensor, lengths: Sequence[int]) -> None:
        super().__init__()
        self._like = like
        gaps = [-length % (ALIGNMENT // like.itemsize) for length in lengths]
        self._gaps = like.new_zeros(sum(gaps)).split(gaps)
        self._lengths = list(chain.from_iterable(zip(lengths, gaps, strict=True)))
        self._kept: dict[tuple[str, int], torch.Tensor] = {}

    def across(self, group: Group, leaves_of: Sequence[range]) -> Sequence[torch.Tensor]:
        """The sum of all workers' leaves."""
        if group.size == 1:
            return self.root()
        length = sum(self._lengths)
        width = -(-length // group.size)  # of a slice; the last ends in padding
        theirs = [subtrees(leaves) for leaves in leaves_of]
        slices: dict[Subtree, torch.Tensor] = {}
        outgoing = self._memory("outgoing", 0, group.size, width)
        # One exchange for everyone's first subtree, one for their second, and so on.
        for turn in range(max(map(len, theirs))):
            if self._stack:
                outgoing = self._memory("outgoing", turn, group.size, width) if turn else outgoing
                pieces = zip(self._stack.pop(0)[1], self._gaps, strict=True)
                torch.cat(list(chain.from_iterable(pieces)), out=outgoing.view(-1)[:length])
            senders = [turn < len(one) for one in theirs]
            incoming = self._memory("incoming", turn, sum(senders), width)
            group.start_exchange(outgoing, incoming, senders)
            slices.update(zip((one[turn] for one in theirs if turn < len(one)), incoming, strict=True))
        group.wait()
        for subtree in sorted(slices):
            self.add(subtree, [slices[subtree]])
        total: Sequence[torch.Tensor] = (
            group.gather_into(outgoing, self.root()[0]).view(-1)[:length].split(self._lengths)
        )
        return total[::2]

    def discard(self) -> None:
        """Lets go of the memory too: an abandoned exchange may still write to it."""
        self._stack, self._kept = [], {}

    def _memory(self, purpose: str, turn: int, *shape: int) -> torch.Tensor:
        """On the CPU it is kept, as fresh pages cost more than the exchange. CUDA's allocator has its own cache."""
        memory = self._kept.get((purpose, turn))
        if memory is None or memory.shape != shape:
            memory = self._like.new_empty(shape)
            if memory.is_cpu:
                self._kept[purpose, turn] = memory
        return memory
