"""What a step needs from a way of reducing."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from steadystep.contract.batch import BatchPlan
from steadystep.training.comm.group import Group


class Reduction(Protocol):
    """A step calls begin, backward for each micro-batch, finish; and after the vote, install."""

    def begin(self, group: Group, plan: BatchPlan) -> None: ...

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """May start operations on the group, but waits for none."""

    def finish(self) -> list[bool]:
        """Wait until every sum is whole. Returns which parameters got a gradient on this worker."""

    def sums(self) -> Mapping[int, torch.Tensor]:
        """After `finish`, by the parameter's id: at least those that any worker used. There may be others."""

    def install(self, used: Sequence[bool]) -> None:
        """Put the sums into `.grad` of the parameters that any worker used, and update the buffers."""

    def discard(self) -> None:
        """Undo a step that will not be applied."""
