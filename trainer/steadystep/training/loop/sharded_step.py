"""Under `Optimizer`: a step from its vote until all workers have the new weights."""

import contextlib
import math

import torch

from steadystep.training.base import torch_private
from steadystep.training.base.errors import Refusal
from steadystep.training.comm.vote import Tally
from steadystep.training.elastic.context import LoopContext
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.optim.gradient_norms import GradientNorms
from steadystep.training.optim.update import NOTHING_TO_TRAIN, learning_rate
from steadystep.training.reduction.sharded import ShardedReduction
from steadystep.training.sharding.holdings import Holdings
from steadystep.training.sharding.update import Account, Decision, ShardedUpdate, norms_of


class ShardedStep:
    rate: float  # once the update has been made, like the next
    overflowed: bool

    def __init__(self, context: LoopContext, holdings: Holdings, step: StepTransaction) -> None:
        self._context, self._updater, self._holdings, self._step = context, context.updater, holdings, step
        self._loss_scale = context.updater.loss_scale
        self._index_of = {id(parameter): index for index, parameter in enumerate(holdings.parameters)}

    def update(self, reduction: ShardedReduction, norms: GradientNorms) -> None:
        """Collective. Raises GroupBroken, after which the step is either redone or finished by the next group."""
        step, account = self._step, self._prepare(reduction, norms)
        step.update = update = ShardedUpdate(self._holdings, self._update_own)
        update.finish(step.group, update.decide(step.group, account, is_skipped=bool(step.skipped)))

    def _prepare(self, reduction: ShardedReduction, norms: GradientNorms) -> Account:
        step, updater, factor = self._step, self._updater, (self._loss_scale / self._step.span.size) ** 2
        reduction.install_gradients(step.tally.used)
        first_held = set(self._holdings.first_held_by(step.group))
        own = [one for one in updater.parameters if self._index_of[id(one)] in first_held]
        gradients = {self._index_of[id(one)]: one.grad for one in own if one.grad is not None}
        measures, summed = reduction.scale_of is not None, norms_of(gradients)
        whole_square = norms.of_step(only=set(map(id, own))) / factor if measures else 0
        step.prepare_update(updater.parameters)
        if self._loss_scale != 1 and (held := [one.grad for one in updater.parameters if one.grad is not None]):
            torch_private.multiply_each(held, 1 / self._loss_scale)
        return Account(
            summed=summed,
            final=norms_of(gradients) if updater.max_grad_norm else {},
            overflowed=updater.scales_loss
            and not math.isfinite(sum(summed.values()))
            and not all(one.isfinite().all() for one in gradients.values()),
            counts=reduction.counts_of_passes(step.counts) if measures else [],
            squares=[one / factor for one in reduction.squares],
            whole_square=whole_square,
        )

    def _update_own(self, decision: Decision) -> None:
        step, updater, tuner = self._step, self._updater, self._context.tuner
        norm = math.hypot(*decision.summed.values()) / self._loss_scale
        step.tally = tally = Tally.model_validate(dict(step.tally) | {"gradient_norm": norm})
        if (noise := decision.noise(tally.count, tally.samples)) and not tally.non_finite:
            self._context.state.noise.add(noise)
        if not (step.skipped or decision.summed):
            raise Refusal(NOTHING_TO_TRAIN)
        norms = [
            torch.full((1,), decision.final[index], dtype=one.dtype, device=one.device)
            for one in updater.trained
            if (index := self._index_of[id(one)]) in decision.final
        ]
        with tuner.scaled_optimizer(tally) if tuner else contextlib.nullcontext():
            self.rate, self.overflowed = learning_rate(updater.optimizer), decision.overflowed
            if not step.skipped:
                updater.update_shard(norms, overflowed=decision.overflowed)
