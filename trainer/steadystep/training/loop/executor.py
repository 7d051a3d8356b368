"""One step on one worker: its passes, the reduction, the vote and the update."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from steadystep.contract.batch import BatchPlan, plan_batch
from steadystep.contract.noise import Measurement
from steadystep.contract.order import pass_seed, update_seed
from steadystep.contract.steplog import StepRecord
from steadystep.contract.steptime import Placement
from steadystep.training.base.errors import GroupBroken
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Action, Ballot, Intent, Loss, Tally, hold_vote
from steadystep.training.data.loading import Loader, MicroBatch, Request
from steadystep.training.data.seeding import generators_preserved, seed_generators, torch_generator_state
from steadystep.training.elastic.context import Recipe
from steadystep.training.link.reporter import Reporter
from steadystep.training.loop.micro_batches import Deal, Dealer
from steadystep.training.optim.gradient_norms import GradientNorms, add_up
from steadystep.training.optim.losses import as_sum_and_count, read_losses
from steadystep.training.reduction.base import Reduction
from steadystep.training.reduction.bitwise import BitwiseReduction
from steadystep.training.reduction.buffers import Buffers
from steadystep.training.reduction.ddp import DdpReduction

LossFunction = Callable[[Any, Any], Any]

_SMALL_MODEL_BYTES = 2**24


class _Passes(NamedTuple):
    losses: list[Loss]
    indexes: list[int]
    squares: list[float]


class Stepper:
    def __init__(self, recipe: Recipe, loss_fn: LossFunction, loader: Loader, reporter: Reporter) -> None:
        self._recipe, self._loss_fn, self._loader, self._reporter = recipe, loss_fn, loader, reporter
        self._state, self._device = recipe.state, recipe.placer.device
        self._experiment = recipe.options.experiment
        self._buffers = Buffers(recipe.model)
        self._trainable: list[nn.Parameter] = []
        self._reduction = self._new_reduction()
        self._aimed_at: tuple[int, Deal] | None = None
        self.dealer = Dealer(recipe)
        self.holds_gradient = False  # the whole gradient of the next step, which a peer may have applied
        self.drew_random_numbers: bool | None = None  # in its first pass

    def warm_up(self, world_size: int) -> None:
        """Compile kernels and touch memory with throwaway passes, so that the job does not wait for that."""
        compiled = self._recipe.placer.compiled
        is_small = sum(p.nbytes for p in self._trainable) < _SMALL_MODEL_BYTES
        if self._device.type == "cpu" and is_small and not compiled:
            return
        deal = self.dealer.even_deal(world_size)
        size = len(deal.passes(1, deal.plan(deal.batch))[0])
        # A second size makes torch.compile treat the batch as variable now, and not at the first resize.
        sizes = (max(size, 3), max(size, 3) - 1) if compiled else (size,)
        self._buffers.remember()
        try:
            with generators_preserved(self._device):
                for size in sizes:
                    self._rehearse(min(size, self._recipe.timeline.samples))
        except torch.OutOfMemoryError:
            self._drop_gradient()
        self._buffers.restore()
        self._state.set_memory_aside()

    def compute(self, group: Group, nodes: int) -> Tally:
        """Compute and reduce the next step's gradient. Raises GroupBroken, after which the step can be tried again."""
        if self.holds_gradient:
            self._drop_gradient()  # the buffers are restored already, and may since have come from a peer
        step = self._state.step + 1
        deal = self.dealer.deal_in(group)
        plan = deal.plan(self._recipe.timeline.span(step).size)
        passes = deal.passes(step, plan)
        try:
            intent = Intent(group, Action.STEP, self._state.step)
            self._begin(step, group, plan, deal)
            started = time.perf_counter()
            made = self._make_passes(step, passes)
            seconds = time.perf_counter() - started
            if made is None:
                self._make_room(step, passes)
            intent.check()
            used = self._reduction.finish()
        except GroupBroken:
            self._undo()
            raise
        self._buffers.restore()  # until the vote is known, the state is that of the last finished step
        self.holds_gradient = True
        link, (losses, indexes, squares) = self._reporter.link, made or _Passes([], [], [])
        ballot = Ballot(
            generation=link.newest_number,
            stopping=link.stopping,
            out_of_memory=made is None,
            seconds=seconds,
            micro_sizes=[len(offsets) for offsets in deal.usual_passes(plan)],
            losses=losses,
            used=used,
            indexes=indexes,
            squares=squares,
            noise_scale=self._state.noise.value,
            next_batch=self._batch_after(step, Placement(group.size, nodes)) if group.rank == 0 else 0,
        )
        tally = hold_vote(group, ballot, plan)
        if not tally.redo:
            self.dealer.observe(deal, plan, tally.seconds)
        return tally

    def apply(self, tally: Tally) -> StepRecord:
        step, updater = self._state.step + 1, self._recipe.updater
        timeline, adapter = self._recipe.timeline, self._recipe.adapter
        span, progress = timeline.span(step), timeline.progress_after(step - 1)
        self._reduction.install(tally.used)
        if tally.measured_passes > 1:
            whole = self._norms.of_step() / self._gradient_factor(step) ** 2
            self._state.noise.add(Measurement(tally.measured_passes, tally.squares, whole, tally.count, tally.samples))
        seed_generators(update_seed(self._experiment.seed, step), self._device)
        with adapter.scaled_optimizer(tally) if adapter else contextlib.nullcontext():
            rate = updater.learning_rate
            skipped = updater.update(timeline.weight_of(step) * span.size / tally.count if tally.count else None)
        if skipped == "overflow":
            self._buffers.restore()
        self._state.step, self.holds_gradient = step, False
        record = tally.as_record(step, span.epoch, rate, skipped)
        if adapter:
            record = adapter.advance(record, tally)
        updater.move_schedule(progress, timeline.progress_after(step))
        return record

    def _rehearse(self, size: int) -> None:
        """Through the reduction too, so that its buckets exist."""
        self._reduction.begin(Group.alone(self._device), plan_batch(size, 1, None))
        total, _ = self._forward(self._recipe.fetcher.in_training_order(Request(1, range(size))))
        self._reduction.backward(total.double(), last=True)
        self._reduction.finish()
        self._clear_gradients()

    def _batch_after(self, step: int, placement: Placement) -> int:
        if (adapter := self._recipe.adapter) is None:
            return 0
        limit = self.dealer.largest_pass
        return adapter.batch_after(step, self._state.noise.value, self._state.stopwatch.model, placement, limit)

    def _gradient_factor(self, step: int) -> float:
        """Dividing by the step's samples is right for means. For counts, `apply` corrects it once they are known."""
        return self._recipe.updater.loss_scale / self._recipe.timeline.span(step).size

    def _begin(self, step: int, group: Group, plan: BatchPlan, deal: Deal) -> None:
        if list(map(id, self._trainable)) != [id(p) for p in self._state.parameters if p.requires_grad]:
            self._reduction.discard()
            self._reduction = self._new_reduction()
        self._clear_gradients()
        self._buffers.remember()
        self._reduction.begin(group, plan)
        self._norms = GradientNorms(self._recipe.updater.optimizer)
        if self._aimed_at != (step, deal):
            self._loader.aim(deal.requests(self._recipe.timeline, step))
        self._aimed_at = step + 1, deal

    def _make_passes(self, step: int, passes: list[range]) -> _Passes | None:
        """None if memory ran out."""
        factor, measures = self._gradient_factor(step), step % self.dealer.noise_interval == 0
        sums, indexes, norms = [], list[int](), []
        if not passes:
            self._loader.take()
        try:
            for offsets in passes:
                micro_batch = self._loader.take()
                seed_generators(pass_seed(self._experiment.seed, step, offsets.start), self._device)
                total, count = self._forward(micro_batch)
                with self._norms.of_backward() if measures and count else contextlib.nullcontext() as parts:
                    self._reduction.backward(total.double() * factor, last=offsets is passes[-1])
                if parts is not None:
                    norms.append((parts, count))
                sums.append((total.detach(), count))
                indexes += micro_batch.indexes
        except torch.OutOfMemoryError:
            return None
        squares = [add_up(parts) / factor**2 / count for parts, count in norms]
        return _Passes(read_losses(sums), indexes, squares)

    def _forward(self, micro_batch: MicroBatch) -> tuple[torch.Tensor, float]:
        placer = self._recipe.placer
        generator = torch_generator_state(self._device) if self.drew_random_numbers is None else None
        with torch.enable_grad(), placer.autocast():
            result = self._loss_fn(self._recipe.model, placer.place(micro_batch.batch))
        if generator is not None:
            self.drew_random_numbers = not torch.equal(generator, torch_generator_state(self._device))
        return as_sum_and_count(result, len(micro_batch.indexes), "The loss function")

    def _make_room(self, step: int, passes: list[range]) -> None:
        self._reporter.warn("OutOfMemory", self.dealer.halve(step, max(map(len, passes))))
        self._undo()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _undo(self) -> None:
        self._buffers.restore()
        self._drop_gradient()

    def _drop_gradient(self) -> None:
        self._reduction.discard()
        self._clear_gradients()
        self.holds_gradient, self._aimed_at = False, None

    def _clear_gradients(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None

    def _new_reduction(self) -> Reduction:
        self._trainable = [parameter for parameter in self._state.parameters if parameter.requires_grad]
        kind = BitwiseReduction if self._experiment.bitwise else DdpReduction
        return kind(self._trainable, self._buffers, self._device)
