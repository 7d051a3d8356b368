"""A sum over numbered leaves whose rounding does not depend on which worker holds which leaf.

The leaves are added along one binary tree, fixed by their numbers. A worker sums the whole subtrees within its run of
leaves. Each worker then finishes the tree for one slice of the vector, and all gather the slices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from steadystep.training.group import Group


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


class TreeSum:
    def __init__(self, like: torch.Tensor, length: int) -> None:
        self._like, self._length = like, length
        self._stack: list[tuple[Subtree, torch.Tensor]] = []

    def add(self, subtree: Subtree, vector: torch.Tensor) -> None:
        """Subtrees must come from left to right. Takes ownership of the vector."""
        while self._stack and self._stack[-1][0].width == subtree.width and subtree.start // subtree.width % 2:
            left, total = self._stack.pop()
            subtree, vector = Subtree(left.start, 2 * left.width), total.add_(vector)
        self._stack.append((subtree, vector))

    def across(self, group: Group, leaves_of: Sequence[range]) -> torch.Tensor:
        """The sum of all workers' leaves."""
        if group.size == 1:
            return self._root()
        slice_length = -(-self._length // group.size)
        outgoing = self._like.new_zeros((group.size, len(self._stack), slice_length))
        for row, (_, vector) in enumerate(self._stack):
            for rank, part in enumerate(vector.split(slice_length)):
                outgoing[rank, row, : len(part)] = part
        self._stack.clear()
        theirs = [subtrees(leaves) for leaves in leaves_of]
        incoming = group.exchange(outgoing, [len(own) for own in theirs])
        for subtree, part in zip((subtree for own in theirs for subtree in own), incoming, strict=True):
            self.add(subtree, part)
        return group.gather(self._root()).view(-1)[: self._length]

    def _root(self) -> torch.Tensor:
        _, total = self._stack.pop()
        while self._stack:
            total = self._stack.pop()[1].add_(total)
        return total
