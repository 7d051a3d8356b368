"""One step on one worker: its micro-batches, the reduction, the vote and the update."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from steadystep.contract.batch import BatchPlan, plan_batch
from steadystep.contract.goodput.noise import Measurement
from steadystep.contract.goodput.steptime import Placement
from steadystep.contract.memory import HOLDERS
from steadystep.contract.steplog import StepRecord
from steadystep.training.base.device import Stopwatch
from steadystep.training.base.errors import GroupBroken, Refusal
from steadystep.training.checks.hangs import HangWatch, Stage
from steadystep.training.checks.probe import Prober
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.data.fetching import FetchRequest, MicroBatch
from steadystep.training.data.loading import Loader
from steadystep.training.data.seeding import generators_preserved, torch_generator_state
from steadystep.training.elastic.context import LoopContext
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.link.reporter import Reporter
from steadystep.training.loop.gradient_cache import GradientCache
from steadystep.training.loop.micro_batches import Assignment, MicroBatchPlanner
from steadystep.training.loop.sharded_step import ShardedStep
from steadystep.training.optim.gradient_norms import GradientNorms, add_up
from steadystep.training.optim.losses import BatchLoss, Loss
from steadystep.training.optim.update import learning_rate
from steadystep.training.reduction.base import Reduction
from steadystep.training.reduction.bitwise import BitwiseReduction
from steadystep.training.reduction.buffers import Buffers
from steadystep.training.reduction.ddp import DdpReduction
from steadystep.training.reduction.fsdp import FsdpReduction, silenced
from steadystep.training.reduction.sharded import ShardedReduction
from steadystep.training.sharding.fsdp import EMPTY_UNDER_FULL

LossFunction = Callable[[Any, Any], Any]

_SMALL_MODEL_BYTES = 2**24
_COUNT_BELOW_ONE = (
    "The loss function returned a pair, which is read as (sum, count), and its count is below 1. If the second is a "
    "figure to log, such as an accuracy, the loss is being divided by it: return Loss(value, metrics={...})."
)


class StepExecutor:
    """Computes and applies steps with the script's loss function."""

    def __init__(
        self,
        context: LoopContext,
        loss_fn: LossFunction,
        encode: LossFunction | None,
        loader: Loader,
        reporter: Reporter,
    ) -> None:
        self._context, self._loader, self._reporter = context, loader, reporter
        self._loss_fn = functools.partial(self._call, loss_fn)
        self._state, self._device = context.state, context.compute.device
        self._experiment = context.options.experiment
        self._buffers = Buffers(context.model)
        self._cache = (
            GradientCache(context, self._buffers, functools.partial(self._call, encode), self._loss_fn)
            if encode
            else None
        )
        self._trainable: list[nn.Parameter] = []
        self._is_full = context.options.sharding == "Full"
        self._reduction = self._new_reduction(spreads_sums=False)
        self._sharded: ShardedStep | None = None
        self._prefetched_for: tuple[int, Assignment] | None = None
        self.planner = MicroBatchPlanner(context, measures_noise=not (encode or self._is_full))
        self._last: StepTransaction | None = None
        self.drew_random_numbers: bool | None = None  # in its first micro-batch

    def warm_up(self, world_size: int) -> None:
        """Compile kernels and touch memory with throwaway micro-batches, so that the job does not wait for that."""
        compiled = self._context.compute.compiled
        is_small = sum(p.nbytes for p in self._trainable) < _SMALL_MODEL_BYTES
        if self._is_full or (self._device.type == "cpu" and is_small and not compiled):
            return
        assignment = self.planner.even_assignment(world_size)
        size = len(assignment.micro_batches(1, assignment.plan(assignment.batch))[0])
        # A second size makes torch.compile treat the batch as variable now, and not at the first resize.
        sizes = (max(size, 3), max(size, 3) - 1) if compiled else (size,)
        self._buffers.remember()
        try:
            with generators_preserved(self._device):
                for size in sizes:
                    self._rehearse(size if self._context.streams else min(size, self._context.timeline.samples))
        except torch.OutOfMemoryError:
            self._drop_gradient()
        self._buffers.restore()
        self._state.set_memory_aside()

    def prober(self) -> Prober:
        fetcher, dtype = self._context.fetcher, self._context.compute.dtype

        def fetch(positions: range) -> MicroBatch:
            if self._context.streams:
                return fetcher.for_probe(positions)
            self._loader.serve(iter([FetchRequest(1, positions)]))
            self._prefetched_for = None
            return self._loader.take()

        def loss(micro_batch: MicroBatch) -> tuple[torch.Tensor, float]:
            return self._loss(micro_batch)[:2]

        return Prober(
            self._state, self._device, fetch, loss, dtype, self._is_full, fetcher.forget_probe, not self._cache
        )

    def restore_buffers(self) -> None:
        """In the middle of a step, to what they were before it."""
        if self._last and self._last.number > self._state.step:
            self._buffers.restore()

    def compute(self, step: StepTransaction, nodes: int, watch: HangWatch) -> None:
        """Compute and reduce the step's gradient, and vote. Raises GroupBroken, after which it can be tried again."""
        if self._last and self._last.holds_gradient:
            self._drop_gradient()  # the buffers are restored already, and may since have come from a peer
        self._last, group = step, step.group
        assignment = self.planner.assignment_in(group)
        plan = assignment.plan(step.span.size)
        micro_batches = assignment.micro_batches(step.number, plan)
        try:
            self._begin(step.number, group, plan, assignment)
            with watch.during(Stage.AWAITING_BODIES, step.number, group):
                declare(group, Action.STEP, self._state.step)
            if self._context.holdings:
                with watch.during(Stage.AWAITING_GRADIENTS, step.number, group):
                    self._context.holdings.even_out(group)
            stopwatch = Stopwatch(self._device)
            if self._cache:
                squares = self._accumulate_through(self._cache, step, micro_batches, watch)
            else:
                with watch.during(Stage.COMPUTING, step.number, group):
                    squares = self._accumulate(step, micro_batches, assignment.fillers(plan))
            stopwatch.stop()
            if squares is None:
                self._make_room(step.number, micro_batches)
            step.begin_digest()
            with watch.during(Stage.AWAITING_GRADIENTS, step.number, group):
                used = self._reduction.finish()
        except GroupBroken:
            self._undo()
            raise
        self._buffers.restore()  # until the vote is known, the state is that of the last finished step
        sums, updater = dict(self._reduction.sums()), self._context.updater
        trained = [sums.pop(id(parameter)) for parameter in updater.trained if id(parameter) in sums]
        ballot = step.ballot(stopwatch, [*trained, *sums.values()], updater.loss_scale, len(trained))
        ballot = replace(
            ballot,
            suspects=() if self._cache else ballot.suspects,  # there, any sample may be the cause
            out_of_memory=squares is None,
            micro_sizes=[len(offsets) for offsets in assignment.usual_micro_batches(plan)],
            used=used,
            squares=squares or (),
            noise_scale=self._state.noise.value,
            next_batch=self._batch_after(step.number, Placement(group.size, nodes)) if group.rank == 0 else 0,
        )
        with watch.during(Stage.AWAITING_GRADIENTS, step.number, group):
            tally = step.vote(ballot)
        if not tally.redo:
            self.planner.observe(assignment, plan, tally.seconds)

    def update_shards(self, step: StepTransaction, watch: HangWatch) -> None:
        """Collective, between the vote and `apply`. Does nothing where every worker holds the whole gradient."""
        if self._context.holdings and isinstance(self._reduction, ShardedReduction):
            self._sharded = ShardedStep(self._context, self._context.holdings, step)
            with watch.during(Stage.AWAITING_GRADIENTS, step.number, step.group):
                self._sharded.update(self._reduction, self._norms)

    def apply(self, step: StepTransaction, before_update: Callable[[], object]) -> StepRecord:
        tally, updater, tuner = step.tally, self._context.updater, self._context.tuner
        progress = self._context.timeline.progress_after(step.number - 1)
        self._reduction.install(tally.used)
        self._buffers.take_changes()
        sharded = self._sharded
        rate, overflowed = (sharded.rate, sharded.overflowed) if sharded else self._update(step, before_update)
        if overflowed or step.skipped in ("non-finite", "requested"):
            self._buffers.restore()
        record = step.commit(rate, overflowed=overflowed)
        if tuner:
            record = tuner.advance(record, tally)
        updater.move_schedule(progress, self._context.timeline.progress_after(step.number))
        return record

    def _update(self, step: StepTransaction, before_update: Callable[[], object]) -> tuple[float, bool]:
        """Returns the learning rate, and whether the gradient has overflowed."""
        tally, updater, tuner = step.tally, self._context.updater, self._context.tuner
        if tally.measured_passes > 1 and not tally.non_finite:
            whole = self._norms.of_step() / self._gradient_factor(step) ** 2
            self._state.noise.add(Measurement(tally.measured_passes, tally.squares, whole, tally.count, tally.samples))
        step.prepare_update(updater.parameters)
        # Joiners that are being preloaded could not tell that it is to be skipped.
        may_overflow = updater.scales_loss and not math.isfinite(tally.gradient_norm or 0)
        with tuner.scaled_optimizer(tally) if tuner else contextlib.nullcontext():
            rate = learning_rate(updater.optimizer)
            return rate, not step.skipped and not updater.update((lambda: None) if may_overflow else before_update)

    def _rehearse(self, size: int) -> None:
        """Through the reduction too, so that its buckets exist."""
        self._reduction.begin(Group.alone(self._device), plan_batch(size, 1, None))
        micro_batch = self._context.fetcher.for_probe(range(size))
        if self._cache and micro_batch.size:  # the loss may count on a whole step
            total = sum((one.sum() for one in self._cache.encoding_of(micro_batch).tensors), torch.zeros(()))
        else:
            total = self._loss(micro_batch).total
        self._reduction.backward(total.double(), last=True)
        self._reduction.finish()
        self._clear_gradients()

    def _batch_after(self, step: int, placement: Placement) -> int:
        if (tuner := self._context.tuner) is None:
            return 0
        limit = self.planner.micro_batch_limit
        return tuner.batch_after(step, self._state.noise.value, self._state.step_timer.model, placement, limit)

    def _gradient_factor(self, step: StepTransaction) -> float:
        """What the gradient of a summed loss has been multiplied by."""
        return self._context.updater.loss_scale / step.span.size

    def _begin(self, step: int, group: Group, plan: BatchPlan, assignment: Assignment) -> None:
        spreads_sums, self._sharded = self._context.holdings is not None and group.size > HOLDERS, None
        is_stale = list(map(id, self._trainable)) != [id(p) for p in self._state.parameters if p.requires_grad]
        if is_stale or spreads_sums != isinstance(self._reduction, ShardedReduction):
            self._reduction.discard()
            self._reduction = self._new_reduction(spreads_sums=spreads_sums)
        self._clear_gradients()
        self._buffers.remember()
        self._reduction.begin(group, plan)
        self._norms = GradientNorms(self._context.updater.optimizer)
        if self._prefetched_for != (step, assignment):
            self._loader.serve(assignment.requests(self._context.timeline, step))
        self._prefetched_for = step + 1, assignment

    def _accumulate(
        self, step: StepTransaction, micro_batches: list[range], fillers: list[range]
    ) -> list[float] | None:
        """Returns the squared gradient norms, if this step measures the noise. None if memory ran out."""
        measures, norms = step.number % self.planner.noise_interval == 0 and not self._is_full, []
        if measures and isinstance(self._reduction, ShardedReduction):  # only a holder knows the optimizer's scale
            measures, self._reduction.scale_of = False, self._norms.scale_of
        if not (micro_batches or fillers):
            self._loader.take()
        try:
            for offsets in micro_batches:
                micro_batch = self._loader.take()
                step.begin_micro_batch(offsets.start, micro_batch.indexes)
                total, count, metrics = self._loss(micro_batch)
                step.add_metrics(metrics)
                if 0 < count < 1:
                    self._reporter.warn_once("CountBelowOne", _COUNT_BELOW_ONE)
                loss = step.weigh(total, count, self._context.updater.loss_scale)
                with self._norms.of_backward() if measures and count else contextlib.nullcontext() as parts:
                    self._reduction.backward(loss, last=offsets is micro_batches[-1])
                if parts is not None:
                    norms.append((parts, count))
            for _ in fillers:
                self._reduction.backward(silenced(self._loss(self._loader.take()).total), last=False)
        except torch.OutOfMemoryError:
            return None
        squares = add_up([parts for parts, _ in norms])
        return [one / self._gradient_factor(step) ** 2 / count for one, (_, count) in zip(squares, norms, strict=True)]

    def _accumulate_through(
        self, cache: GradientCache, step: StepTransaction, micro_batches: list[range], watch: HangWatch
    ) -> list[float] | None:
        """As `_accumulate`. The micro-batches' gradients are not independent, so they tell nothing of the noise."""
        with watch.during(Stage.COMPUTING, step.number, step.group):
            if not micro_batches:
                self._loader.take()
            cache.encode(step, micro_batches, self._loader.take)
        with watch.during(Stage.AWAITING_GRADIENTS, step.number, step.group):
            cache.gather(step)
        with watch.during(Stage.COMPUTING, step.number, step.group):
            return [] if cache.backward(step, self._reduction) else None

    def _loss(self, micro_batch: MicroBatch) -> BatchLoss:
        if not micro_batch.size and self._is_full:
            raise Refusal(EMPTY_UNDER_FULL)
        if not micro_batch.size:
            return BatchLoss.of_nothing()
        place, cache = self._context.compute.place, self._cache
        given = cache.encoding_of(micro_batch).encoded if cache else place(micro_batch.batch)
        loss = BatchLoss.of(result := self._loss_fn(given), micro_batch.size)
        if self._is_full and not loss.over:  # its peers await this backward pass all the same
            value = result.value if isinstance(result, Loss) else result
            return loss._replace(
                total=silenced(torch.as_tensor(value[0] if isinstance(value, tuple | list) else value))
            )
        return loss

    def _call(self, function: LossFunction, given: Any) -> Any:
        """One of the script's."""
        generator = torch_generator_state(self._device) if self.drew_random_numbers is None else None
        with torch.enable_grad(), self._context.compute.autocast():
            result = function(self._context.model, given)
        if generator is not None:
            self.drew_random_numbers = not torch.equal(generator, torch_generator_state(self._device))
        return result

    def _make_room(self, step: int, micro_batches: list[range]) -> None:
        self._reporter.warn("OutOfMemory", self.planner.halve(step, max(map(len, micro_batches), default=1)))
        self._undo()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _undo(self) -> None:
        self._buffers.restore()
        self._drop_gradient()

    def _drop_gradient(self) -> None:
        self._reduction.discard()
        self._clear_gradients()
        self._prefetched_for = None

    def _clear_gradients(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None

    def _new_reduction(self, *, spreads_sums: bool) -> Reduction:
        self._trainable = [parameter for parameter in self._state.parameters if parameter.requires_grad]
        bitwise, holdings = self._experiment.bitwise, self._context.holdings
        if self._is_full:
            return FsdpReduction(self._trainable, self._buffers, self._state.used_layers)
        if holdings and spreads_sums:
            return ShardedReduction(self._trainable, self._buffers, self._device, holdings.by_id, bitwise=bitwise)
        return (BitwiseReduction if bitwise else DdpReduction)(self._trainable, self._buffers, self._device)
