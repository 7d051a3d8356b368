"""A job's steps as a framework makes them. The framework reduces the gradient and updates; the rest is done here."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from steadystep.contract.messages import Report
from steadystep.contract.steplog import StepRecord
from steadystep.integrations._core.drift import StepFacts, drift
from steadystep.integrations._core.feed import FedMicroBatch, MicroBatchFeed, ProcessRank
from steadystep.integrations._core.samplers import began_with_plain_order
from steadystep.integrations._core.schedulers import SchedulerTracker
from steadystep.store import Location
from steadystep.training.base.cuda import require_gpu
from steadystep.training.base.device import Stopwatch
from steadystep.training.base.errors import Refusal
from steadystep.training.base.memory_layout import separate_gradients
from steadystep.training.base.options import RunOptions, resolve_options
from steadystep.training.base.torch_private import NormWithStatistics
from steadystep.training.base.validation import check_model, check_optimizer
from steadystep.training.checks.hangs import Stage
from steadystep.training.checks.probe import Prober
from steadystep.training.comm.intent import Action, declare
from steadystep.training.data.fetching import Collate, MicroBatch
from steadystep.training.data.loading import LoaderOptions
from steadystep.training.data.orders import Order
from steadystep.training.data.seeding import CPU
from steadystep.training.data.streams.timeline import STREAM_LENGTH, StreamTimeline
from steadystep.training.data.training_data import TrainingData
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.elastic.watchdog import Watchdog
from steadystep.training.elastic.worker import Worker
from steadystep.training.link.base import Link
from steadystep.training.link.opening import open_link, refusals_reported
from steadystep.training.link.reporter import Reporter
from steadystep.training.loop.exits import LoopExit
from steadystep.training.optim.losses import as_sum_and_count
from steadystep.training.optim.update import learning_rate
from steadystep.training.reduction.fsdp import silenced, whole_norms
from steadystep.training.sharding import fsdp
from steadystep.training.state.training_state import TrainingState

_COMPLETED: dict[Location, Link] = {}  # by this process


class Session:
    """After `start`: `begin_micro_batch`, `weigh`, backward and `end_micro_batch`; and for each step, `end_step`."""

    _step: StepTransaction  # the one that is under way

    def __init__(
        self,
        dataset: Any,
        collate: Collate | None,
        process: ProcessRank,
        arguments: Mapping[str, Any],
        output_dir: str | os.PathLike[str] | None,
        loader: LoaderOptions,
        order: Order | None = None,
        *,
        from_sampler: bool = False,
        can_shard: bool = False,
    ) -> None:
        """`arguments` are the experiment outside a job. Collective."""
        self._link: Link | None = None
        self.dataset, self._process = dataset, process
        with self.refusals_reported():
            require_gpu()
            # A run that an earlier release began has passed the sampler over, and keeps its order.
            self.ignores_sampler = bool(order and from_sampler and began_with_plain_order(output_dir))
            data = TrainingData(dataset, None if self.ignores_sampler else order)
            self.options = resolve_options(arguments, output_dir, data.samples, data.order, data.values)
            _check_job(self.options, process, can_shard=can_shard)
            if (folder := self.options.output_dir) and folder in _COMPLETED:
                self._link = _COMPLETED[folder]  # an agent hears a process only once
                raise Refusal(
                    f"This script has already trained to the end in {folder}, and would only load that result. "
                    "Each run needs an output folder of its own, and a job has only one."
                )
            self.timeline = data.timeline(self.options.experiment, loader.num_workers or None)
            if self.timeline.is_open_ended:
                raise Refusal(f"A framework needs the run's length, and a stream's is not known. {STREAM_LENGTH}.")
            self._fetcher = data.fetcher(self.options.experiment, self.timeline, collate)
            self.feed = MicroBatchFeed(self.options, self.timeline, self._fetcher, process, loader)
        self.finished = False
        self._waiting: deque[FedMicroBatch] = deque()  # handed out, and not yet begun
        self._begun = 0
        self._modes: list[tuple[nn.Module, bool]] = []  # as they were in the last step
        self._mutes: list[RemovableHandle] = []
        self._voted = False  # on the step that is under way
        self._body_is_open = False  # a step has ended, and its checkpoint or resize is still due

    @property
    def is_sharded(self) -> bool:
        return self.options.sharding == "Full"

    @property
    def steps_done(self) -> int:
        return self._state.step

    @property
    def loss(self) -> float:
        """Of the whole step, from its last micro-batch to its end; otherwise 0."""
        return self._step.tally.loss_sum / self._step.tally.count if self._voted and self._step.tally.count else 0.0

    def refusals_reported(self) -> AbstractContextManager[None]:
        return refusals_reported(lambda: self._link)

    def start(
        self,
        model: nn.Module,
        rates: SchedulerTracker,
        scaler: Any,
        extras: Mapping[str, Any],
        *,
        needs_evaluation: bool = False,
        loss: Callable[[MicroBatch], tuple[torch.Tensor, float]] | None = None,
        half_precision: bool = False,
        has_start_hooks: bool = False,
    ) -> None:
        """Join the job, and take up its state.

        A run that goes on from a step skips that step's evaluation. With `needs_evaluation`, that would change the run.
        `loss` is for probes. `has_start_hooks` says that the script has code which runs as training or an epoch begins.
        """
        self._needs_evaluation = needs_evaluation or rates.follows_a_metric
        with self.refusals_reported():
            check_model(model, may_be_sharded=self.is_sharded)
            if self.is_sharded:
                fsdp.check_job(self.options, {"a loss scaler, as for fp16": scaler})
                fsdp.shard(model, rates.optimizer, self._process.device)
            check_optimizer(rates.optimizer)
            self._rates, self._scaler = rates, scaler
            parts = rates.stateful_parts | ({"loss_scale": scaler} if scaler else {})
            parts |= {"stream": self.timeline} if isinstance(self.timeline, StreamTimeline) else {}
            self._state = TrainingState(
                model, rates.optimizer, parts, extras, rates.off_step, is_sharded=self.is_sharded
            )
            self._link = open_link((self._process.rank, self._process.world_size))
            self._reporter = Reporter(self._link, self.timeline)
            context = RunContext(self.options, self.timeline, self.dataset, self._state, self._process.device, None)
            autocast = torch.bfloat16 if half_precision else None
            prober = Prober(
                self._state,
                self._process.device,
                self.feed.fetch_apart,
                loss,
                autocast,
                True,
                self._fetcher.forget_probe,
            )
            self._worker = Worker(context, self._reporter, CPU, prober)
            self._worker.membership.undo_step = self._restore_modes
            self.exit = LoopExit(self._worker, self._link)
            self._watchdog = Watchdog(
                self._link, self._worker.membership, self._process.device, saves=not self.is_sharded
            )
        self._sees_loss, self._watch = loss is not None, self._worker.membership.watch
        self._carry_on()
        if self.ignores_sampler and self._worker.is_main:
            self._reporter.warn("SamplerNotUsed", "The run began without the DataLoader's sampler, and goes on so.")
        # Those hooks ran in the process that saved this state, and are about to run again.
        runs_again = has_start_hooks and self.steps_done and self._state.epoch_begun in (None, self._next_epoch)
        self._taken_up = self._state.snapshot(copy_tensors=True) if runs_again and not self.finished else None

    def rest_of_epoch(self) -> Iterator[Any]:
        """The batches. Between two steps, this may save a checkpoint or end the process for a resize."""
        self.end_step()  # a loop that counts its batches does not ask for one more
        self._begin_epoch()
        while not self.finished:
            step = self.steps_done + 1
            with self.refusals_reported(), self._watch.during(Stage.AWAITING_BODIES, step, self._step.group):
                declare(self._step.group, Action.STEP, self.steps_done)
            self._rates.begin(step)
            self._buffers = {name: one.clone() for name, one in self._running_buffers().items()}
            self._stopwatch, self._first_scale = Stopwatch(self._process.device), self._loss_scale
            batches = self.feed.batches(step)
            for _ in range(self.feed.accumulation_steps):
                with self.refusals_reported(), self._watch.during(Stage.COMPUTING, step, self._step.group):
                    fed, batch = next(batches)
                self._waiting.append(fed)
                yield batch
            self.end_step()
            if step % self.timeline.steps_per_epoch == 0:
                return  # what the framework does at an epoch's end comes before the checkpoint
            self._carry_on()

    def begin_micro_batch(self) -> None:
        self._fed = self._waiting.popleft()
        self._begun += 1
        self._step.begin_micro_batch(self._fed.offset, self._fed.indexes)
        self._watch.enter(Stage.COMPUTING if self._sees_loss else Stage.IN_SCRIPT, self._step.number, self._step.group)

    def weigh(self, result: Any, source: str) -> torch.Tensor:
        """The loss whose gradient, added up over micro-batches and averaged over processes, is that of the step."""
        self._watch.leave()
        with self.refusals_reported():
            total, count = as_sum_and_count(result, self._fed.samples, source)
        value: torch.Tensor = result[0] if isinstance(result, tuple | list) else result
        if not (count and self._fed.indexes) and self.is_sharded:
            total, count = silenced(value), 0
        elif not (count and self._fed.indexes):
            # Its peers still await this backward pass. A factor of 0 alone would let through the NaN of 0 / 0.
            total, count = value.reshape(()).nan_to_num() * 0, 0
            self._mutes = [p.register_hook(torch.zeros_like) for p in self._state.parameters if p.requires_grad]
        return self._step.weigh(total, count, self._process.world_size).to(value.dtype)

    def end_micro_batch(self) -> None:
        while self._mutes:
            self._mutes.pop().remove()
        if self._begun and not self._voted:
            separate_gradients(self._state.parameters)
            if self._begun == self.feed.accumulation_steps:
                self._vote()

    def end_step(self) -> None:
        """Once the optimizer and the framework's schedulers have stepped. Does nothing in the middle of a step."""
        self.end_micro_batch()
        if not self._voted:
            return
        # A fused optimizer is stepped even after an overflow, and skips by itself.
        record = self._step.commit(self._rate, overflowed=self._loss_scale < self._first_scale)
        self._check_for_drift(record)
        self._rates.advance()
        if record.skipped in ("non-finite", "requested") or (record.skipped == "overflow" and record.loss is None):
            for name, buffer in self._running_buffers().items():
                buffer.copy_(self._buffers.get(name, buffer))
        with self.refusals_reported(), self._watchdog.suspended(state_is_whole=not self._needs_evaluation):
            self._worker.record(self._step, record)
        self._voted, self._body_is_open, self._begun = False, True, 0

    def warn(self, reason: str, message: str) -> None:
        """Once for the job."""
        if self._worker.is_main and not self.steps_done:
            self._reporter.warn(reason, message)

    def unsaved(self) -> AbstractContextManager[None]:
        """For a passing change to the state, which no save may catch. It must not wait for a peer."""
        return self._watchdog.held_off()

    def conclude(self) -> None:
        """Complete the run at the last step that was made. One that has only begun is dropped."""
        if not self.finished:
            self._watch.leave()
            if self._voted or self._rates.updates:
                self.end_step()
            self._state.concluding, self._body_is_open = True, False
            self._carry_on()

    def leave_loop(self, *, stopped: bool) -> None:
        """As `conclude`, but the run is complete only if the script has `stopped` it, or ends cleanly."""
        self._watch.leave()
        self._state.body_has_ended = not (self._voted or self._body_is_open)
        if self._voted and self._rates.updates:
            self.end_step()
        self._state.concluding |= stopped
        with self._watchdog.suspended(state_is_whole=False):
            self.exit.leave()

    @property
    def _loss_scale(self) -> float:
        return float(self._scaler.get_scale()) if self._scaler else 1.0

    @property
    def _next_epoch(self) -> int:
        return self.timeline.pass_of(self.steps_done + 1)

    def _restore_modes(self) -> None:
        """For a save in the middle of an evaluation."""
        for module, training in self._modes:
            module.training = training

    def _running_buffers(self) -> dict[str, torch.Tensor]:
        """Those that a batch of NaNs would spoil."""
        layers = {name: one for name, one in self._state.modules.items() if isinstance(one, NormWithStatistics)}
        return {key: one for name, layer in layers.items() for key, one in layer.named_buffers(name)}

    def _begin_epoch(self) -> None:
        """Or the rest of one. The framework's own hooks for that have run."""
        if self.finished:
            return
        if self._taken_up:
            self._state.load(self._taken_up)
            self._taken_up = None
        if self.steps_done < self.timeline.total_steps:
            self._state.epoch_begun = self._next_epoch
            self.feed.announce_epoch(self.steps_done + 1)
        with self.refusals_reported():
            self._worker.membership.prove()
        self._carry_on()
        if not self.finished:
            self.feed.start_at(self.steps_done + 1)

    def _carry_on(self) -> None:
        if self.finished:
            return
        try:
            with self.refusals_reported(), self._watchdog.suspended(state_is_whole=True):
                if self._body_is_open:
                    self._body_is_open = False
                    self._worker.after_body(self._step)
                step = self._worker.next_step()  # never a late one: a process is in only one generation
        except BaseException:
            self.feed.close()
            raise
        if step:
            self._step = step
            return
        self.finished = True
        if self.options.output_dir:
            _COMPLETED[self.options.output_dir] = self._reporter.link
        self._reporter.link.restore_signals()
        self._worker.close()
        self._rates.close()
        self.feed.close()

    def _vote(self) -> None:
        step, self._modes = self._step, [(module, module.training) for module in self._state.modules.values()]
        gradients = [parameter.grad for parameter in self._state.parameters if parameter.grad is not None]
        self._stopwatch.stop()
        with self.refusals_reported():
            self._state.used_layers.compare(step.group)
        step.vote(
            step.ballot(
                self._stopwatch, whole_norms(gradients, step.group) if self.is_sharded else gradients, self._first_scale
            )
        )
        with self.refusals_reported():
            self._worker.must_redo(step, can_redo=False)  # it raises if the states differ, and the job starts again
        with self._watchdog.suspended(state_is_whole=False):
            self._voted, self._rate = True, learning_rate(self._rates.optimizer)
        step.prepare_update(self._state.parameters)
        if step.skipped and not self._scaler:
            for parameter in self._state.parameters:
                parameter.grad = None
        elif step.skipped in ("non-finite", "requested") and gradients:
            gradients[0].fill_(torch.nan)  # a loss scaler insists on gradients, and skips such a one by itself

    def _check_for_drift(self, record: StepRecord) -> None:
        rates = self._rates
        facts = StepFacts(
            record=record,
            planned_samples=self._step.span.size,
            planned_rate=rates.planned,
            updates=rates.updates,
            other_optimizer=rates.other_optimizer,
            scheduler_steps=rates.scheduler_steps,
            scheduler_length=rates.scheduler_length,
            total_steps=self.timeline.total_steps,
            has_unknown_scheduler=rates.has_unknown_scheduler,
            micro_batches=self.feed.accumulation_steps,
            follows_a_metric=rates.follows_a_metric,
            overridden_rate=rates.overridden_rate,
        )
        if self._worker.is_main and not self._reporter.link.report.drift and (message := drift(facts)):
            self._reporter.warn("ScheduleDrift", message)
            self._reporter.link.update(Report(drift=message))


class EpochLoader:
    """Takes a DataLoader's place. Its length is an epoch's, and a loop over it runs on from where the job stands."""

    def __init__(self, session: Session, before_first_batch: Callable[[], None] = lambda: None) -> None:
        self._session, self._before_first_batch = session, before_first_batch
        self.dataset = session.dataset

    def __len__(self) -> int:
        return self._session.timeline.steps_per_epoch * self._session.feed.accumulation_steps

    def __iter__(self) -> Iterator[Any]:
        self._before_first_batch()
        yield from self._session.rest_of_epoch()


def _check_job(options: RunOptions, process: ProcessRank, *, can_shard: bool) -> None:
    if options.sharding == "Optimizer":
        raise Refusal("spec.sharding: Optimizer needs the loop of steadystep.Run, not a framework's.")
    if options.sharding and not can_shard:
        raise Refusal("spec.sharding: Full needs steadystep.Run, Accelerate or the Transformers Trainer.")
    if options.experiment.bitwise:
        raise Refusal("spec.reproducibility: Bitwise needs the loop of steadystep.Run, not a framework's.")
    if options.experiment.adaptive:
        raise Refusal("spec.batch.adaptive: an adaptive batch needs the loop of steadystep.Run, not a framework's.")
    if (launched := int(os.environ.get("WORLD_SIZE", process.world_size))) != process.world_size:
        raise Refusal(
            f"{launched} processes were launched, but the framework sees {process.world_size}: each would train alone. "
            "Let it use DDP; without a GPU, set ACCELERATE_USE_CPU=true."
        )
