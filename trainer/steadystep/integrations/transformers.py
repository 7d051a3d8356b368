"""Steadystep in the Transformers `Trainer`."""

import copy
import math
import os
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState

from steadystep.contract import env
from steadystep.contract.schedule import Schedule
from steadystep.contract.timeline import steps_in_epoch
from steadystep.integrations._core.patching import patched
from steadystep.integrations._core.samplers import dataset_of, order_of
from steadystep.integrations._core.schedulers import SchedulerTracker, follows_a_metric, refuse_plateau
from steadystep.integrations._core.session import EpochLoader, Session
from steadystep.integrations.accelerate import check_data_parallel, rank_of
from steadystep.training.base.errors import Refusal
from steadystep.training.data.fetching import MicroBatch
from steadystep.training.data.loading import LoaderOptions
from steadystep.training.data.streams.sources import is_stream
from steadystep.training.data.training_data import TrainingData
from steadystep.training.link.opening import refusals_reported
from steadystep.training.optim.losses import as_sum_and_count
from steadystep.training.optim.update import JobSchedule, step_scheduler
from steadystep.training.sharding import fsdp

__all__ = ["Trainer"]

_HISTORY = (
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
    "num_input_tokens_seen",
    "total_flos",
)
_START_HOOKS = ("on_train_begin", "on_epoch_begin")
_FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")
_LOSSES = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")  # what the logged means are made of


class Trainer(transformers.Trainer):
    """Takes the batch, the length, the data order and the schedule from the job, and resumes by itself.

    Outside a job they are what the TrainingArguments say.
    """

    _session: Session
    _awaits_data = False
    _fillers: deque[bool]  # for each micro-batch that is left of the step, whether it is one
    _is_filler = False
    _input_tokens = 0  # of the step so far
    lr_scheduler: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with refusals_reported():
            if resume_from_checkpoint:
                raise Refusal("Leave out resume_from_checkpoint: a run resumes by itself from its output folder.")
            self._check()
        # First, so that the user's callbacks see the counters of the job and not of this process.
        callbacks = self.callback_handler.callbacks
        callbacks.insert(0, steps := _TransformersHooks(self))
        callbacks.insert(max(map(callbacks.index, [steps, *self._updaters()])) + 1, end := _StepEnd(self))
        self._awaits_data, self._fillers = True, deque()
        try:
            outcome = super().train(None, *args, **kwargs)
        finally:
            self._awaits_data = False
            self.remove_callback(steps)
            self.remove_callback(end)
        return outcome._replace(training_loss=outcome.metrics["train_loss"])

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.is_in_train and "train_runtime" in logs:  # the Trainer would divide by the steps of this launch
            logs["train_loss"] = self._total_loss_scalar / max(self.state.global_step, 1)
        super().log(logs, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        """The job's batches for `train`. A script that asks, to count them or look at one, gets the stock loader."""
        if not self._awaits_data:
            return super().get_train_dataloader()
        args, self._awaits_data = self.args, False
        with refusals_reported():
            # Of a stream, Accelerate may keep only this process's shards.
            whole = {"prepare": lambda loader: loader} if is_stream(self.train_dataset) else {}
            with patched(self.accelerator, **whole):
                stock = super().get_train_dataloader()  # it knows which columns to drop
            dataset, order = dataset_of(stock), order_of(stock)
            samples = TrainingData(dataset, order).samples
            loader = LoaderOptions.of(stock, sets_epoch=True)
        self._session = session = Session(
            dataset,
            stock.collate_fn,
            rank_of(self.accelerator),
            {} if env.SETTINGS in os.environ else self._experiment(samples),
            output_dir=None if env.OUTPUT_DIR in os.environ else args.output_dir,
            loader=loader,
            order=order,
            from_sampler=True,
            can_shard=not any(kind.__module__.startswith("trl.") for kind in type(self).__mro__),
        )
        if session.is_sharded:
            self._shard()
        args.per_device_train_batch_size = self._train_batch_size = session.feed.plan(1).micro_batch_size
        args.gradient_accumulation_steps = session.feed.accumulation_steps
        args.max_steps = session.timeline.total_steps
        args.average_tokens_across_devices = False  # the vote counts them, once a step
        return EpochLoader(session)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        settings = self.is_in_train and self._session.options.experiment.learning_rate
        if settings and self.lr_scheduler is None:
            with self._session.refusals_reported():
                if (kind := transformers.SchedulerType(self.args.lr_scheduler_type).value) in _FOLLOW_A_METRIC:
                    refuse_plateau(f"the lr_scheduler_type {kind}")
                self.lr_scheduler = JobSchedule(optimizer or self.optimizer, Schedule(settings, num_training_steps))
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Has the stock step compute this batch's own mean loss, and weighs that on its way to the backward pass."""
        session, backward = self._session, self.accelerator.backward
        targets = self._get_num_items_in_batch([inputs], self.args.device)

        def weighed_backward(mean: torch.Tensor, **options: Any) -> None:
            backward(session.weigh(mean if targets is None else (mean * targets, targets), "compute_loss"), **options)

        session.begin_micro_batch()
        self._fillers = self._fillers or deque(session.feed.fillers(session.steps_done + 1))
        self._is_filler = self._fillers.popleft()
        self.accelerator.backward, self.current_gradient_accumulation_steps = weighed_backward, 1
        try:
            super().training_step(model, inputs, None if targets is None else torch.as_tensor(targets).clamp(min=1))
        finally:
            self.accelerator.backward = backward
        self._end_micro_batch()
        return torch.tensor(session.loss, device=self.args.device)  # the Trainer adds up what the micro-batches return

    def _check(self) -> None:
        check_data_parallel(self.accelerator)
        if self.args.auto_find_batch_size or self.args.n_gpu > 1:
            raise Refusal("auto_find_batch_size and several GPUs in one process are not supported.")

    def _shard(self) -> None:
        """Before the Trainer makes its optimizer."""
        args, accelerator = self.args, self.accelerator
        unsupported = {"a save_strategy other than 'no'": args.save_strategy != "no", "fp16": args.fp16}
        with self._session.refusals_reported():
            fsdp.check_job(self._session.options, unsupported)
            fsdp.shard(self.model, self.optimizer, args.device)
        # It gets its autocast, and is from then on left as it is, where it would be wrapped in DDP.
        accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
        self.model._is_accelerate_prepared = True

    def _updaters(self) -> list[Any]:
        """The callbacks that change the state as a step ends. It is not whole, and cannot be saved, until they have."""
        return []

    def _more_state(self) -> dict[str, Any]:
        """What a subclass keeps on the trainer. Called once, as training begins."""
        return {}

    def _end_micro_batch(self) -> None:
        self._session.end_micro_batch()

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """Without fillers, and only for a whole step: one that is cut short is made again."""
        if self._is_filler and self.args.include_num_input_tokens_seen != "no":
            inputs = {name: one[:0] for name, one in inputs.items() if isinstance(one, torch.Tensor) and one.ndim}
        counter = SimpleNamespace(num_input_tokens_seen=self._input_tokens)
        with patched(self, state=counter):
            super()._track_num_input_tokens(inputs)
        self._input_tokens = counter.num_input_tokens_seen
        if not self._fillers:
            self.state.num_input_tokens_seen += self._input_tokens
            self._input_tokens = 0

    def _probe_loss(self, micro_batch: MicroBatch) -> tuple[torch.Tensor, float]:
        if not self.model.training:
            self.model.train()
        inputs = self._prepare_inputs(micro_batch.batch)
        targets = self._get_num_items_in_batch([inputs], self.args.device)
        with self.compute_loss_context_manager():
            items = None if targets is None else torch.as_tensor(targets).clamp(min=1)
            mean = self.compute_loss(self.model, inputs, num_items_in_batch=items)
        return as_sum_and_count(
            mean if targets is None else (mean * targets, targets), micro_batch.size, "compute_loss"
        )

    def _load_best_model(self) -> None:
        self._session.conclude()  # the run's checkpoint must hold the weights of its step
        super()._load_best_model()

    def _experiment(self, samples: int | None) -> dict[str, Any]:
        args = self.args
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        steps_per_epoch = steps_in_epoch(samples or 0, batch, drop_last=args.dataloader_drop_last)
        if samples is None and args.max_steps <= 0:
            raise Refusal("max_steps must be set for a stream, whose length is not known.")
        return {
            "global_batch_size": batch,
            "max_micro_batch_size": args.per_device_train_batch_size,
            "steps": args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch),
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last,
        }


class _TransformersHooks(transformers.TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer._awaits_data:
            with refusals_reported():
                raise Refusal(
                    "get_train_dataloader is overridden, so the job cannot form the batches. Return super()'s."
                )
        trainer, session = self._trainer, self._trainer._session
        optimizer: Any = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        settings = session.options.experiment.learning_rate
        rates = SchedulerTracker(optimizer, settings, session.timeline.total_steps, stepwise=[trainer.lr_scheduler])
        model = trainer.accelerator.unwrap_model(trainer.model)
        stops_early = any(isinstance(one, EarlyStoppingCallback) for one in trainer.callback_handler.callbacks)
        more = trainer._more_state()
        scaler, extras = trainer.accelerator.scaler, {"trainer": _History(trainer), **more}
        hooks = (getattr(one, name) for one in trainer.callback_handler.callbacks for name in _START_HOOKS)
        session.start(
            model,
            rates,
            scaler,
            extras,
            needs_evaluation=stops_early or args.load_best_model_at_end,
            loss=trainer._probe_loss,
            half_precision=args.fp16 or args.bf16,
            has_start_hooks=any(not hook.__module__.startswith(("transformers.", "steadystep.")) for hook in hooks),
        )
        if not more and any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
            session.warn(
                "StateNotKept",
                "This mix of trainers loses TRL's token count and a synced reference model at a resize or a resume. "
                "The SFTTrainer and the DPOTrainer of steadystep.integrations.trl keep them.",
            )
        state.global_step = trainer._initial_global_step = session.steps_done
        state.epoch = state.global_step / session.timeline.steps_per_epoch
        args.eval_on_start &= not session.steps_done  # or each resize would cost early stopping some patience

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        state.epoch = state.global_step / trainer._session.timeline.steps_per_epoch
        if trainer.accelerator.optimizer_step_was_skipped and not follows_a_metric(trainer.lr_scheduler):
            step_scheduler(trainer.lr_scheduler)  # the Trainer would let the schedule slip by a step

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:  # before the last evaluation, which may be long
            self._trainer._session.conclude()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._session.conclude()


class _StepEnd(transformers.TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._session.end_step()


class _History:
    """What the Trainer and its callbacks remember, such as the patience left to early stopping."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._state = trainer, trainer.state
        self._callbacks = [one for one in trainer.callback_handler.callbacks if isinstance(one, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        history = {name: copy.copy(getattr(self._state, name)) for name in _HISTORY}
        return {
            **history,
            "losses": {name: copy.deepcopy(getattr(self._trainer, name)) for name in _LOSSES},
            "callbacks": [callback.state().get("attributes", {}) for callback in self._callbacks],
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for name in _HISTORY:
            setattr(self._state, name, stored[name])
        for name in _LOSSES:
            setattr(self._trainer, name, stored["losses"][name])
        self._trainer._tr_loss = self._trainer._tr_loss.to(self._trainer.args.device)
        for callback, attributes in zip(self._callbacks, stored["callbacks"], strict=True):
            vars(callback).update(attributes)
