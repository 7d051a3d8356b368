"""Under `Optimizer`: a step's update, which the holders make and then send to all."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from pydantic import BaseModel, ConfigDict

from steadystep.contract.goodput.noise import Measurement
from steadystep.training.base import torch_private
from steadystep.training.base.errors import GroupBroken
from steadystep.training.comm.group import Group
from steadystep.training.comm.point_to_point import broadcast, in_batches
from steadystep.training.sharding.holdings import Holdings

_BYTES_AT_ONCE = 2**26


class Account(BaseModel):
    """What one worker knows of the step's gradient: of the parameters that it is the first holder of."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    summed: dict[int, float]  # their norms as they were summed
    final: dict[int, float]  # and as they will be clipped
    overflowed: bool
    # If the noise is measured. A pass is what one worker has summed before sending it.
    counts: list[float]  # of its own passes
    squares: list[float]  # of all workers' passes
    whole_square: float


class Decision(BaseModel):
    """Whoever has it knows that all holders can make their updates. From then on the step is not redone."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    summed: dict[int, float]
    final: dict[int, float]
    overflowed: bool
    updated: tuple[int, ...]  # none if the step is skipped
    passes: int
    squares: float
    whole_square: float

    def noise(self, targets: float, samples: int) -> Measurement | None:
        return Measurement(self.passes, self.squares, self.whole_square, targets, samples) if self.passes > 1 else None


def norms_of(gradients: Mapping[int, torch.Tensor]) -> dict[int, float]:
    norms = torch_private.norm_of_each(list(gradients.values())) if gradients else []
    return dict(zip(gradients, torch.stack([one.double() for one in norms]).tolist() if norms else [], strict=True))


class ShardedUpdate:
    """`decide` and then `finish`. If the group breaks between them, `finish` is called again in the next."""

    def __init__(self, holdings: Holdings, update_own: Callable[[Decision], None]) -> None:
        self._holdings, self._update_own = holdings, update_own
        self.decision: Decision | None = None
        self._has_updated = False

    def decide(self, group: Group, own: Account, *, is_skipped: bool) -> Decision:
        accounts = [Account.model_validate_json(text) for text in group.gather_bytes(own.model_dump_json().encode())]
        counts = [count for one in accounts for count in one.counts]
        squares = [math.fsum(parts) for parts in zip(*(one.squares for one in accounts), strict=True)]
        summed = {index: norm for one in accounts for index, norm in one.summed.items()}
        overflowed = not is_skipped and any(one.overflowed for one in accounts)
        return Decision(
            summed=summed,
            final={index: norm for one in accounts for index, norm in one.final.items()},
            overflowed=overflowed,
            updated=() if is_skipped or overflowed else tuple(sorted(summed)),
            passes=sum(map(bool, counts)),
            squares=sum(square / count for square, count in zip(squares, counts, strict=True) if count),
            whole_square=sum(one.whole_square for one in accounts),
        )

    def finish(self, group: Group, decision: Decision) -> None:
        """Collective. Returns once every worker has all the new weights: a loop's body may change them."""
        self.decision, self._holdings.state.is_being_updated = decision, True
        if not self._has_updated:
            self._has_updated = True
            self._update_own(decision)
        share_weights(group, self._holdings, decision.updated)


def share_weights(group: Group, holdings: Holdings, updated: Sequence[int]) -> None:
    """A second holder keeps its own, so that the checks can compare the two."""
    weights = {index: holdings.parameters[index] for index in updated}
    try:
        for batch in in_batches(((index, one.nbytes) for index, one in weights.items()), _BYTES_AT_ONCE):
            by_source = defaultdict(list)
            for index in batch:
                by_source[holdings.holders[index][0]].append(weights[index])
            broadcast(group, by_source, keeps=[weights[index] for index in batch if index in holdings.own])
    except GroupBroken:
        holdings.state.move_weights()
        raise
    group.gather(torch.tensor([True]))
