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
    def __init__(self, like: torch.Tensor, length: int, workers: int) -> None:
        self._like, self._length = like, length
        self._padded_length = -(-length // workers) * workers  # so that it falls into equal slices
        self._stack: list[tuple[Subtree, torch.Tensor]] = []

    def add_leaf(self, number: int, parts: Sequence[torch.Tensor]) -> None:
        self.add(Subtree(number, 1), torch.cat([*parts, self._like.new_zeros(self._padded_length - self._length)]))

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
        own = [vector.view(group.size, -1) for _, vector in self._stack]
        spare = own[0] if own else self._like.new_empty((group.size, self._padded_length // group.size))
        self._stack.clear()
        theirs = [subtrees(leaves) for leaves in leaves_of]
        # One exchange for everyone's first subtree, one for their second, and so on: so none has to be copied.
        slices: dict[Subtree, torch.Tensor] = {}
        for turn in range(max(map(len, theirs))):
            senders = [turn < len(one) for one in theirs]
            incoming = group.start_exchange(own[turn] if turn < len(own) else spare, senders)
            slices.update(zip((one[turn] for one in theirs if turn < len(one)), incoming, strict=True))
        group.wait()
        for subtree in sorted(slices):
            self.add(subtree, slices[subtree])
        return group.gather_into(spare, self._root()).view(-1)[: self._length]

    def _root(self) -> torch.Tensor:
        _, total = self._stack.pop()
        while self._stack:
            total = self._stack.pop()[1].add_(total)
        return total
