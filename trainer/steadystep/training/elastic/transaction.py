"""One step as a transaction, whether the library's loop or a framework computes it."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from steadystep.contract.messages import Generation
from steadystep.contract.order import micro_batch_seed, update_seed
from steadystep.contract.steplog import SkipReason, StepRecord, finite_or_none
from steadystep.training.base import torch_private
from steadystep.training.base.device import Stopwatch, to_host
from steadystep.training.checks.digests import Digests
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Ballot, Readiness, Sum, Tally, hold_vote
from steadystep.training.data.seeding import seed_generators
from steadystep.training.elastic.context import RunContext
from steadystep.training.link.base import Link
from steadystep.training.optim.losses import SumAndCount
from steadystep.training.sharding.update import ShardedUpdate


class StepTransaction:
    """For each micro-batch, `begin_micro_batch` and `weigh`. Then `vote`, `prepare_update` and `commit`.

    Until the vote has a result, the step can be dropped and begun again in another group.
    """

    tally: Tally  # once the vote has a result

    def __init__(
        self,
        context: RunContext,
        link: Link,
        group: Group,
        digests: Digests | None,
        prepare_next: Callable[[Generation | None], Readiness],
        *,
        saves: bool,
        second_try: bool,
    ) -> None:
        self._context, self._link, self.group, self._digests = context, link, group, digests
        self._prepare_next, self._saves, self._second_try = prepare_next, saves, second_try
        self.update: ShardedUpdate | None = None  # once it has begun, if it is one
        self.number = context.state.step + 1
        self.span = context.timeline.span(self.number)
        self.holds_gradient = False  # the whole of it, from the vote to the commit: a peer may have applied it
        self.late = False  # the result came from a peer, which has been through this step's body already
        self._indexes: Sequence[int] = ()
        self._offset = 0
        self._fetched: dict[int, Sequence[int]] = {}  # by offset: each once, however many backward passes it has
        self._sums: list[torch.Tensor] | None = None  # for its digest
        self._weighed: list[tuple[Sequence[int], torch.Tensor, float]] = []  # samples, summed loss, count
        self._metrics: list[tuple[str, SumAndCount]] = []

    def begin_micro_batch(self, offset: int, indexes: Sequence[int]) -> None:
        """`offset` is that of its first sample in the step. One with no `indexes` stays out of the vote."""
        self._offset, self._indexes = offset, indexes
        seed = micro_batch_seed(self._context.options.experiment.seed, self.number, offset)
        seed_generators(seed, self._context.device)

    def weigh(self, total: torch.Tensor, count: float, scale: float) -> torch.Tensor:
        """The micro-batch's part of the step's mean loss, times `scale`."""
        if self._indexes:
            self._fetched[self._offset] = self._indexes
            self._weighed.append((self._indexes, total.detach(), count))
        # Dividing by the step's samples is right for means. For counts, the vote brings the correction.
        return total.double() * scale / self.span.size

    @property
    def counts(self) -> list[float]:
        """Of this worker's micro-batches."""
        return [count for *_, count in self._weighed]

    def add_metrics(self, metrics: Mapping[str, SumAndCount]) -> None:
        self._metrics += metrics.items()

    def begin_digest(self) -> None:
        """It needs no gradient, so it can be made while that travels."""
        if self._digests and self._sums is None:
            self._sums = self._digests.sums_for_step(self.number)

    def ballot(
        self, stopwatch: Stopwatch, gradients: Sequence[torch.Tensor], loss_scale: float, trained: int = 0
    ) -> Ballot:
        """Call once the gradient is reduced. This is where a step waits for its device.

        The norm that it reports is that of the first so many `trained` of the gradients.
        """
        verifies, newest = self._context.options.verifies, self._link.generation
        # For as long as a loss scale can be lowered, all is put down to an overflow but a loss that is NaN.
        may_overflow = loss_scale > 1
        watches = verifies and not may_overflow
        measured = list(gradients if watches else gradients[:trained])
        totals = [*(total for _, total, _ in self._weighed), *(total for _, (total, _) in self._metrics)]
        each = [torch.stack(list(torch_private.norm_of_each(measured)))] if measured else []
        self.begin_digest()
        copies = iter(to_host([*totals, *each, *(self._sums or ())], self._context.device))
        losses = [(next(copies).item(), count) for _, _, count in self._weighed]
        metrics: dict[str, list[Sum]] = {}
        for name, (_, count) in self._metrics:
            metrics.setdefault(name, []).append((next(copies).item(), count))
        norms = next(copies).tolist() if measured else []
        # A norm may overflow by itself, above all in half precision.
        finite = not watches or math.isfinite(sum(norms)) or all(one.isfinite().all() for one in measured)
        spoilt = [
            indexes
            for (indexes, _, _), (total, _) in zip(self._weighed, losses, strict=True)
            if math.isnan(total) or (math.isinf(total) and not may_overflow)
        ]
        return Ballot(
            generation=newest.number if newest else 0,
            readiness=self._prepare_next(newest),
            stopping=self._link.stopping,
            seconds=stopwatch.seconds,
            micro_sizes=[len(indexes) for indexes, _, _ in self._weighed],
            losses=losses,
            metrics=metrics,
            gradient_norm=math.hypot(*norms[:trained]) / loss_scale if trained else None,
            indexes=[index for indexes in self._fetched.values() for index in indexes],
            digest=self._digests.of_sums(list(copies)) if self._digests else 0,
            held_digest=self._digests.of_held(self._digests.part_for(self.number)) if self._digests else 0,
            tolerance=self._digests.tolerance if self._digests else 0,
            non_finite=verifies and (bool(spoilt) or not finite),
            suspects=[index for indexes in spoilt for index in indexes],
            second_try=self._second_try,
            saves=self._saves,
            unseated=newest is not None and self._link.rank_in(newest) is None,
        )

    @property
    def skipped(self) -> SkipReason | None:
        """Why the vote's result is not to be applied."""
        if (source := self._context.options.job.start_from) and self.number in source.skip_steps:
            return "requested"
        if self.tally.non_finite and self._context.options.enforces:
            return "non-finite"
        return None if self.tally.count else "no-targets"

    def vote(self, ballot: Ballot) -> Tally:
        """Raises GroupBroken."""
        self.holds_gradient = True
        self.tally = hold_vote(self.group, ballot)
        return self.tally

    def prepare_update(self, parameters: Iterable[torch.Tensor]) -> None:
        """Make their gradients those of the mean over the step's count, and seed the optimizer alike on all workers."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if gradients and not self.skipped and self._correction != 1:
            torch_private.multiply_each(gradients, self._correction)
        seed_generators(update_seed(self._context.options.experiment.seed, self.number), self._context.device)

    def commit(self, rate: float, *, overflowed: bool) -> StepRecord:
        """Call once the optimizer has stepped, or has skipped the step."""
        self._context.state.step, self.holds_gradient = self.number, False
        self._context.state.is_being_updated, self.update = False, None
        tally = self.tally
        loss = tally.loss_sum / tally.count if tally.count else math.nan
        norm = tally.gradient_norm * self._correction if tally.count and tally.gradient_norm is not None else math.nan
        return StepRecord(
            step=self.number,
            epoch=self.span.epoch,
            lr=rate,
            loss=finite_or_none(loss),
            grad_norm=finite_or_none(norm),
            metrics={name: finite_or_none(value) for name, value in tally.metrics.items()} or None,
            samples=tally.samples,
            data_digest=tally.data_digest,
            world_size=tally.world_size,
            time=time.time(),
            skipped=self.skipped or ("overflow" if overflowed else None),
            **(streams.commit() if (streams := self._context.streams) else {}),
        )

    @property
    def _correction(self) -> float:
        return self._context.timeline.weight_of(self.number) * self.span.size / self.tally.count
