"""One step as a transaction, whether the library's loop or a framework computes it."""

import math
import time
from collections.abc import Iterable, Sequence

import torch

from steadystep.contract.batch import BatchPlan
from steadystep.contract.order import micro_batch_seed, update_seed
from steadystep.contract.steplog import SkipReason, StepRecord
from steadystep.training.base import torch_private
from steadystep.training.checks.digests import Digests
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Ballot, Tally, hold_vote
from steadystep.training.data.seeding import seed_generators
from steadystep.training.elastic.context import RunContext
from steadystep.training.link.base import Link
from steadystep.training.optim.losses import read_losses


class StepTransaction:
    """For each micro-batch, `begin_micro_batch` and `weigh`. Then `vote`, `prepare_update` and `commit`.

    Until the vote has a result, the step can be dropped and begun again in another group.
    """

    tally: Tally  # once the vote has a result

    def __init__(
        self, context: RunContext, link: Link, group: Group, digests: Digests | None, *, saves: bool, second_try: bool
    ) -> None:
        self._context, self._link, self.group, self._digests = context, link, group, digests
        self._saves, self._second_try = saves, second_try
        self.number = context.state.step + 1
        self.span = context.timeline.span(self.number)
        self.holds_gradient = False  # the whole of it, from the vote to the commit: a peer may have applied it
        self.late = False  # the result came from a peer, which has been through this step's body already
        self._indexes: Sequence[int] = ()
        self._weighed: list[tuple[Sequence[int], torch.Tensor, float]] = []  # samples, summed loss, count

    def begin_micro_batch(self, offset: int, indexes: Sequence[int]) -> None:
        """`offset` is that of its first sample in the step. One with no `indexes` stays out of the vote."""
        self._indexes = indexes
        seed = micro_batch_seed(self._context.options.experiment.seed, self.number, offset)
        seed_generators(seed, self._context.device)

    def weigh(self, total: torch.Tensor, count: float, scale: float) -> torch.Tensor:
        """The micro-batch's part of the step's mean loss, times `scale`."""
        if self._indexes:
            self._weighed.append((self._indexes, total.detach(), count))
        # Dividing by the step's samples is right for means. For counts, the vote brings the correction.
        return total.double() * scale / self.span.size

    def ballot(self, seconds: float, gradients: Sequence[torch.Tensor], loss_scale: float) -> Ballot:
        """Call once the gradient is reduced."""
        losses, newest = read_losses([(total, count) for _, total, count in self._weighed]), self._link.generation
        # Under a loss scale, a gradient that is not finite is an overflow, for as long as the scale can be lowered.
        finite = not self._context.options.verifies or (
            all(math.isfinite(total) for total, _ in losses) and (loss_scale > 1 or _are_finite(gradients))
        )
        return Ballot(
            generation=self._link.newest_number,
            stopping=self._link.stopping,
            seconds=seconds,
            micro_sizes=[len(indexes) for indexes, _, _ in self._weighed],
            losses=losses,
            # Each once, however many backward passes it had.
            indexes=list(dict.fromkeys(index for indexes, _, _ in self._weighed for index in indexes)),
            digest=self._digests.of_step(self.number) if self._digests else 0,
            tolerance=self._digests.tolerance if self._digests else 0,
            non_finite=not finite,
            second_try=self._second_try,
            saves=self._saves,
            unseated=newest is not None and self._link.rank_in(newest) is None,
        )

    @property
    def skipped(self) -> SkipReason | None:
        """Why the vote's result is not to be applied."""
        if self.tally.non_finite and self._context.options.enforces:
            return "non-finite"
        return None if self.tally.count else "no-targets"

    def vote(self, ballot: Ballot, plan: BatchPlan) -> Tally:
        """Raises GroupBroken."""
        self.holds_gradient = True
        self.tally = hold_vote(self.group, ballot, plan)
        return self.tally

    def prepare_update(self, parameters: Iterable[torch.Tensor]) -> None:
        """Make their gradients those of the mean over the step's count, and seed the optimizer alike on all workers."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if gradients and not self.skipped:
            correction = self._context.timeline.weight_of(self.number) * self.span.size / self.tally.count
            if correction != 1:
                torch_private.multiply_each(gradients, correction)
        seed_generators(update_seed(self._context.options.experiment.seed, self.number), self._context.device)

    def commit(self, rate: float, *, overflowed: bool) -> StepRecord:
        """Call once the optimizer has stepped, or has skipped the step."""
        self._context.state.step, self.holds_gradient = self.number, False
        tally = self.tally
        loss = tally.loss_sum / tally.count if tally.count else math.nan
        return StepRecord(
            step=self.number,
            epoch=self.span.epoch,
            lr=rate,
            loss=loss if math.isfinite(loss) else None,
            samples=tally.samples,
            data_digest=tally.data_digest,
            world_size=tally.world_size,
            time=time.time(),
            skipped=self.skipped or ("overflow" if overflowed else None),
        )


def _are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    norms = torch_private.norm_of_each(list(tensors)) if tensors else []
    # A norm may overflow by itself, above all in half precision.
    return not norms or bool(torch.stack(list(norms)).isfinite().all()) or all(one.isfinite().all() for one in tensors)
