"""One step on one worker: its passes, the reduction, the vote and the update."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from steadystep.contract.balance import Balancer, Speeds
from steadystep.contract.batch import BatchPlan, cut_share, plan_batch
from steadystep.contract.order import derive_seed
from steadystep.contract.steplog import StepRecord
from steadystep.training.errors import GroupBroken, Refusal
from steadystep.training.group import Group
from steadystep.training.loading import Loader, MicroBatch, Request
from steadystep.training.losses import as_sum_and_count
from steadystep.training.randomness import generators_preserved, seed_generators, torch_generator_state
from steadystep.training.recipe import Recipe
from steadystep.training.reduction.base import Reduction
from steadystep.training.reduction.bitwise import BitwiseReduction
from steadystep.training.reduction.buffers import Buffers
from steadystep.training.reduction.ddp import DdpReduction
from steadystep.training.reporting import Reporter
from steadystep.training.vote import Action, Ballot, Intent, Loss, Tally, hold_vote

LossFunction = Callable[[Any, Any], Any]


class Stepper:
    def __init__(self, recipe: Recipe, loss_fn: LossFunction, loader: Loader, reporter: Reporter) -> None:
        self._recipe, self._loss_fn, self._loader, self._reporter = recipe, loss_fn, loader, reporter
        self._state, self._device = recipe.state, recipe.placement.device
        self._experiment = recipe.options.experiment
        self._buffers = Buffers(recipe.model)
        self._trainable: list[nn.Parameter] = []
        self._reduction = self._new_reduction()
        self._aimed_at: tuple[object, ...] | None = None
        self.job_limit = self._experiment.max_micro_batch_size
        self._device_limit = None if self._experiment.bitwise else recipe.options.job.device_micro_batch_size
        self._memory_limit: int | None = None  # found by running out of it
        self._balanced: tuple[Group, Balancer] | None = None
        self.holds_gradient = False  # the whole gradient of the next step, which a peer may have applied
        self.drew_random_numbers: bool | None = None  # in its first pass

    def warm_up(self, world_size: int) -> None:
        """Compile kernels with throwaway passes, so that the job does not wait for them."""
        compiled = self._recipe.placement.compiled
        if self._device.type == "cpu" and not compiled:
            return
        size = len(self._passes(self._plan(1, world_size, None), rank=0)[0])
        # A second size makes torch.compile treat the batch as variable now, and not at the first resize.
        sizes = (max(size, 3), max(size, 3) - 1) if compiled else (size,)
        self._buffers.remember()
        with generators_preserved(self._device), contextlib.suppress(torch.OutOfMemoryError):
            for size in sizes:
                request = Request(1, range(min(size, self._recipe.timeline.samples)))
                total, _ = self._forward(self._recipe.fetcher.in_training_order(request))
                if total.requires_grad:
                    torch.autograd.backward(total)
        self._undo()

    def compute(self, group: Group) -> Tally:
        """Compute and reduce the next step's gradient. Raises GroupBroken, after which the step can be tried again."""
        if self.holds_gradient:
            self._undo()
        step = self._state.step + 1
        balancer = self._balancer_of(group)
        plan = self._plan(step, group.size, balancer.speeds)
        passes = self._passes(plan, group.rank)
        try:
            intent = Intent(group, Action.STEP, self._state.step)
            self._begin(step, group, plan, balancer.speeds)
            started = time.perf_counter()
            losses, indexes, out_of_memory = self._make_passes(step, passes)
            seconds = time.perf_counter() - started
            if out_of_memory:
                self._halve(step, passes)
            intent.check()
            used = self._reduction.finish()
        except GroupBroken:
            self._undo()
            raise
        self._buffers.restore()  # until the vote is known, the state is that of the last finished step
        self.holds_gradient = True
        link, sizes = self._reporter.link, [len(offsets) for offsets in passes]
        heard = link.generation.number if link.generation else 0
        ballot = Ballot(heard, link.stopping, out_of_memory, seconds, sizes, losses, used, indexes)
        tally = hold_vote(group, ballot, plan)
        if self._recipe.options.job.balance and not tally.redo:
            balancer.observe(plan.shares, tally.seconds, lambda speeds: self._plan(1, group.size, speeds))
        return tally

    def apply(self, tally: Tally) -> StepRecord:
        step, updater = self._state.step + 1, self._recipe.updater
        span, rate = self._recipe.timeline.span(step), updater.learning_rate
        self._reduction.install(tally.used)
        # The optimizer and the loop's body draw the same numbers on every worker, at any size.
        seed_generators(derive_seed("update", self._experiment.seed, step), self._device)
        skipped = updater.update(span.size / tally.count if tally.count else None)
        if skipped == "overflow":
            self._buffers.restore()
        self._state.step, self.holds_gradient = step, False
        return tally.as_record(step, span.epoch, rate, skipped)

    def _begin(self, step: int, group: Group, plan: BatchPlan, speeds: Speeds) -> None:
        if list(map(id, self._trainable)) != [id(p) for p in self._state.parameters if p.requires_grad]:
            self._reduction.discard()
            self._reduction = self._new_reduction()
        self._clear_gradients()
        self._buffers.remember()
        self._reduction.begin(group, plan)
        place = (group.rank, group.size, speeds, self.job_limit, self._memory_limit)
        if self._aimed_at != (step, *place):
            self._loader.aim(self._requests(step, group.rank, group.size, speeds))
        self._aimed_at = (step + 1, *place)

    def _make_passes(self, step: int, passes: list[range]) -> tuple[list[Loss], list[int], bool]:
        # Dividing by the step's samples is right for means. For counts, `apply` corrects it once they are known.
        factor = self._recipe.updater.loss_scale / self._recipe.timeline.span(step).size
        sums, indexes = [], list[int]()
        if not passes:
            self._loader.take()
        try:
            for offsets in passes:
                micro_batch = self._loader.take()
                seed_generators(derive_seed("pass", self._experiment.seed, step, offsets.start), self._device)
                total, count = self._forward(micro_batch)
                self._reduction.backward(total.double() * factor, last=offsets is passes[-1])
                sums.append((total.detach(), count))
                indexes += micro_batch.indexes
        except torch.OutOfMemoryError:
            return [], [], True
        return [(total.item(), count) for total, count in sums], indexes, False

    def _forward(self, micro_batch: MicroBatch) -> tuple[torch.Tensor, float]:
        placement = self._recipe.placement
        generator = torch_generator_state(self._device) if self.drew_random_numbers is None else None
        with torch.enable_grad(), placement.autocast():
            result = self._loss_fn(self._recipe.model, placement.place(micro_batch.batch))
        if generator is not None:
            self.drew_random_numbers = not torch.equal(generator, torch_generator_state(self._device))
        return as_sum_and_count(result, len(micro_batch.indexes), "The loss function")

    def _halve(self, step: int, passes: list[range]) -> None:
        size = max(map(len, passes))
        problem = f"Out of memory in step {step}, with a micro-batch of {size}"
        if self._experiment.bitwise:
            raise Refusal(f"{problem}. Bitwise cannot cut a step differently: start again with a lower maxMicroSize.")
        if size == 1:
            raise Refusal(f"{problem}: the model does not fit on this device.")
        self._memory_limit = -(-size // 2)
        self._reporter.warn("OutOfMemory", f"{problem}. This worker redoes it with {self._memory_limit} at most.")
        self._undo()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _undo(self) -> None:
        self._reduction.discard()
        self._buffers.restore()
        self._clear_gradients()
        self.holds_gradient, self._aimed_at = False, None

    def _clear_gradients(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None

    def _new_reduction(self) -> Reduction:
        self._trainable = [parameter for parameter in self._state.parameters if parameter.requires_grad]
        kind = BitwiseReduction if self._experiment.bitwise else DdpReduction
        return kind(self._trainable, self._buffers, self._device)

    def _balancer_of(self, group: Group) -> Balancer:
        """Each group starts afresh, so that all of its members know the same timings."""
        if self._balanced is None or self._balanced[0] is not group:
            self._balanced = group, Balancer(group.size)
        return self._balanced[1]

    def _plan(self, step: int, world_size: int, speeds: Speeds) -> BatchPlan:
        size = self._recipe.timeline.span(step).size
        return plan_batch(size, world_size, self.job_limit, fixed_cuts=self._experiment.bitwise, speeds=speeds)

    def _passes(self, plan: BatchPlan, rank: int) -> list[range]:
        passes = plan.micro_batches(rank)
        if not passes or not (self._device_limit or self._memory_limit):
            return passes
        limit = min(filter(None, (self._device_limit or self.job_limit, self._memory_limit)))
        return cut_share(range(passes[0].start, passes[-1].stop), limit)

    def _requests(self, first_step: int, rank: int, world_size: int, speeds: Speeds) -> Iterator[Request]:
        timeline = self._recipe.timeline
        for step in range(first_step, timeline.total_steps + 1):
            span = timeline.span(step)
            for offsets in self._passes(self._plan(step, world_size, speeds), rank) or [range(0)]:
                yield Request.within(span, offsets)
