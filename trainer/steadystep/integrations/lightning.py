"""Steadystep in the Lightning `Trainer`."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch.utils.data import DataLoader

from steadystep.contract import env
from steadystep.contract.timeline import steps_in_epoch
from steadystep.integrations._core.feed import ProcessRank
from steadystep.integrations._core.patching import patched
from steadystep.integrations._core.samplers import order_of
from steadystep.integrations._core.schedulers import SchedulerTracker
from steadystep.integrations._core.session import EpochLoader, Session
from steadystep.training.base.errors import Refusal
from steadystep.training.base.validation import check_launch
from steadystep.training.data.fetching import MicroBatch
from steadystep.training.data.loading import LoaderOptions
from steadystep.training.data.orders import Order
from steadystep.training.data.training_data import TrainingData
from steadystep.training.link.opening import refusals_reported
from steadystep.training.optim.losses import as_sum_and_count

__all__ = ["Trainer"]

_START_HOOKS = ("on_train_start", "on_train_epoch_start")


class Trainer(pl.Trainer):
    """Takes the devices, the batch, the length and the data order from the job, and resumes by itself.

    Outside a job they are what the arguments and the DataLoader say.
    """

    def __init__(self, **options: Any) -> None:
        if env.SETTINGS in os.environ:
            check_launch()
            options |= {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ[env.NUM_NODES])}
            rank_zero_only.rank = int(os.environ["RANK"])  # it was read at import, which may have been launches ago
        super().__init__(**options)
        self._steps: _LightningHooks | None = None

    @property
    def estimated_stepping_batches(self) -> int | float:
        if self._steps is None:
            stock: int | float = super().estimated_stepping_batches
            return stock
        self.fit_loop.setup_data()
        return self._steps.session.timeline.total_steps

    def fit(
        self,
        model: pl.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        **options: Any,
    ) -> None:
        with refusals_reported():
            _check(self, model, ckpt_path)
        source: Any = self.fit_loop._data_source
        strategy: Any = self.strategy
        self._steps = steps = _LightningHooks(self, source.dataloader)
        source.dataloader = steps.dataloader
        strategy.setup_optimizers = functools.partial(steps.set_up_optimizers, strategy.setup_optimizers)
        strategy.training_step = functools.partial(steps.weighed, strategy.training_step)
        self.callbacks.insert(0, steps)
        try:
            super().fit(model, train_dataloaders, val_dataloaders, datamodule, **options)
        finally:
            self.callbacks.remove(steps)
            del source.dataloader, strategy.setup_optimizers, strategy.training_step


def _check(trainer: Trainer, model: pl.LightningModule, ckpt_path: Any) -> None:
    if ckpt_path:
        raise Refusal("Leave out ckpt_path: a run resumes by itself from its output folder.")
    if type(trainer.strategy) not in (DDPStrategy, SingleDeviceStrategy):
        raise Refusal(f"{type(trainer.strategy).__name__} is not supported: use the strategy ddp, or auto.")
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise Refusal("A strategy that spawns or forks its processes is not supported: use ddp.")
    if not model.automatic_optimization:
        raise Refusal("Manual optimization is not supported: a step must be one update of one optimizer.")
    if any(isinstance(one, GradientAccumulationScheduler) for one in trainer.callbacks):
        raise Refusal("GradientAccumulationScheduler would change the job's global batch.")
    if not _is_whole_epoch(trainer.limit_train_batches) or trainer.reload_dataloaders_every_n_epochs:
        raise Refusal(
            "limit_train_batches, fast_dev_run, overfit_batches and reload_dataloaders_every_n_epochs "
            "would change the job's data order."
        )


def _is_whole_epoch(batches: object) -> bool:
    """A float is a share of the epoch, and an int a count."""
    return isinstance(batches, float) and batches == 1


def _check_loader(loader: Any) -> Order | None:
    if not isinstance(loader, DataLoader):
        raise Refusal(f"The training data must be one DataLoader, not a {type(loader).__name__}.")
    if loader.batch_size is None:
        raise Refusal("The training DataLoader needs a batch_size, and no batch_sampler: the job forms the batches.")
    return order_of(loader)


class _LightningHooks(pl.Callback):
    session: Session

    def __init__(self, trainer: Trainer, stock: Callable[[], Any]) -> None:
        self._trainer, self._stock = trainer, stock
        self._micro_batches_behind = 0  # of the epoch in which this process took the run up
        self._stock_accumulation = trainer.accumulate_grad_batches

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        """By default they go to the logger's folder. That is new in each launch, so the best would be forgotten."""
        for callback in trainer.checkpoint_callbacks if env.OUTPUT_DIR in os.environ else ():
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(Path(os.environ[env.OUTPUT_DIR], "lightning"))

    def dataloader(self) -> EpochLoader:
        trainer, stock = self._trainer, self._stock()
        with refusals_reported():
            order = _check_loader(stock)
            samples = TrainingData(stock.dataset, order).samples
        self.session = session = Session(
            stock.dataset,
            stock.collate_fn,
            ProcessRank(trainer.global_rank, trainer.world_size, trainer.strategy.root_device),
            {} if env.SETTINGS in os.environ else self._experiment(stock, samples),
            output_dir=None if env.OUTPUT_DIR in os.environ else trainer.log_dir,
            loader=LoaderOptions.of(stock, sets_epoch=False),
            order=order,
            from_sampler=True,
        )
        timeline = session.timeline
        trainer.accumulate_grad_batches = session.feed.accumulation_steps
        trainer.fit_loop.epoch_loop.max_steps = timeline.total_steps
        trainer.fit_loop.max_epochs = timeline.pass_of(timeline.total_steps)
        # The default stays as it is, since ModelCheckpoint tells by it that it may wait for the epoch's end.
        if trainer._val_check_time_interval is None and not _is_whole_epoch(trainer.val_check_interval):
            trainer.val_check_interval = self._steps_between_validations() * session.feed.accumulation_steps
        return EpochLoader(session, self._catch_up)

    def set_up_optimizers(self, stock: Callable[[pl.Trainer], None], trainer: pl.Trainer) -> None:
        trainer.fit_loop.setup_data()  # first, since a schedule is often built from max_epochs or max_steps
        stock(trainer)
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step":  # its frequency counts micro-batches, but is looked at only as a step ends
                steps = config.frequency // math.gcd(config.frequency, self._stock_accumulation)
                config.frequency = steps * self.session.feed.accumulation_steps if steps > 1 else 1

    def weighed(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.session.begin_micro_batch()
        module = self._trainer.lightning_module
        with patched(module, training_step=functools.partial(_never_none, module, module.training_step)):
            output = training_step(*args, **kwargs)
        outputs = output if isinstance(output, Mapping) else {"loss": output}
        loss = self.session.weigh(outputs["loss"], "training_step")
        return {**outputs, "loss": loss * self._trainer.accumulate_grad_batches}  # Lightning divides by that

    def on_train_start(self, trainer: Any, module: pl.LightningModule) -> None:
        session, configs = self.session, trainer.lr_scheduler_configs
        stepwise = [one.scheduler for one in configs if (one.interval, one.frequency) == ("step", 1)]
        others = [one.scheduler for one in configs if one.scheduler not in stepwise]
        with session.refusals_reported():
            settings = session.options.experiment.learning_rate
            rates = SchedulerTracker(
                trainer.optimizers[0], settings, session.timeline.total_steps, None, stepwise, others
            )
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        hooks = (getattr(one, name) for one in (module, *trainer.callbacks) for name in _START_HOOKS)
        session.start(
            module,
            rates,
            scaler,
            _kept_state(trainer),
            needs_evaluation=_needs_validation(trainer),
            loss=self._probe_loss,
            half_precision="16" in trainer.precision,
            has_start_hooks=any(not hook.__module__.startswith(("lightning.", "steadystep.")) for hook in hooks),
        )
        if lost := _lost_state(trainer):
            message = f"A resize or a resume does not call {' or '.join(lost)}. Keep that state in a state_dict."
            session.warn("StateNotKept", message)

        done, loop = session.steps_done, trainer.fit_loop
        epochs, steps_in_epoch = divmod(done, session.timeline.steps_per_epoch)
        self._micro_batches_behind = steps_in_epoch * session.feed.accumulation_steps
        loop.epoch_loop._batches_that_stepped = done
        _set(loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, done)
        _set(loop.epoch_loop.batch_progress.total, done * session.feed.accumulation_steps)
        for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
            _set(tracker, epochs)
        for callback in trainer.checkpoint_callbacks:
            callback._last_global_step_saved = done
        trainer.should_stop |= session.finished

    def on_after_backward(self, trainer: Any, module: pl.LightningModule) -> None:
        self.session.end_micro_batch()

    def on_validation_start(self, trainer: Any, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.session.end_step()  # so that the step is not lost if a peer is

    def on_train_end(self, trainer: Any, module: pl.LightningModule) -> None:
        self.session.conclude()

    def _probe_loss(self, micro_batch: MicroBatch) -> tuple[torch.Tensor, float]:
        module, strategy = self._trainer.lightning_module, self._trainer.strategy
        batch = module._on_before_batch_transfer(strategy.precision_plugin.convert_input(micro_batch.batch))
        arguments = (strategy.batch_to_device(batch), 0)[: len(inspect.signature(module.training_step).parameters)]
        with patched(module, log=lambda *_, **__: None), strategy.precision_plugin.train_step_context():
            output = _never_none(module, module.training_step, *arguments)
        loss = output["loss"] if isinstance(output, Mapping) else output
        return as_sum_and_count(loss, micro_batch.size, "training_step")

    def _catch_up(self) -> None:
        """Not before the first batch is asked for: Lightning zeroes these counters as an epoch begins."""
        loop: Any = self._trainer.fit_loop
        _set(loop.epoch_loop.batch_progress.current, self._micro_batches_behind)
        loop._data_fetcher.fetched, self._micro_batches_behind = self._micro_batches_behind, 0

    def _steps_between_validations(self) -> int:
        """Lightning counts micro-batches, of which a step has more or fewer at another size."""
        trainer, epoch = self._trainer, self.session.timeline.steps_per_epoch
        interval = trainer.val_check_interval
        steps = max(1, interval // self._stock_accumulation if isinstance(interval, int) else int(interval * epoch))
        return steps if trainer.check_val_every_n_epoch is None else min(steps, epoch)

    def _experiment(self, stock: Any, samples: int | None) -> dict[str, Any]:
        trainer, batch = self._trainer, stock.batch_size * self._stock_accumulation * self._trainer.world_size
        if samples is None and trainer.max_steps <= 0:
            raise Refusal("max_steps must be set for a stream, whose length is not known.")
        steps_per_epoch = steps_in_epoch(samples or 0, batch, drop_last=stock.drop_last)
        epochs = (samples and trainer.max_epochs) or 0
        ends_by_epochs = epochs > 0 and not 0 < trainer.max_steps < epochs * steps_per_epoch
        if not ends_by_epochs and trainer.max_steps <= 0:
            raise Refusal("Outside a job, set max_epochs or max_steps: a run needs a length.")
        return {
            "global_batch_size": batch,
            "max_micro_batch_size": stock.batch_size,
            **({"epochs": epochs} if ends_by_epochs else {"steps": trainer.max_steps}),
            "seed": int(os.environ.get("PL_GLOBAL_SEED", "0")),
            "drop_last": stock.drop_last,
        }


def _never_none(module: pl.LightningModule, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A batch that the script skips weighs nothing. It still needs a backward pass, which its peers await."""
    if (output := training_step(*args, **kwargs)) is not None:
        return output
    return torch.stack([p.sum().float() for p in module.parameters() if p.requires_grad]).sum() * 0, 0


def _set(tracker: Any, count: int) -> None:
    tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))


def _needs_validation(trainer: Any) -> bool:
    """Whether validation counts towards stopping, or swaps the module's weights for their average meanwhile."""
    return any(isinstance(one, EarlyStopping | WeightAveraging) for one in trainer.callbacks)


def _kept_state(trainer: Any) -> dict[str, Any]:
    kept = {one.state_key: one for one in trainer.callbacks if _overrides(one, pl.Callback, "state_dict")}
    return kept | {f"average of {one.state_key}": one._average_model for one in _averagers(trainer)}


def _lost_state(trainer: Any) -> list[str]:
    """The hooks by which Lightning would restore something, and that a resize does not call."""
    hooks = [
        (trainer.lightning_module, pl.LightningModule, "on_load_checkpoint"),
        (trainer.datamodule, pl.LightningDataModule, "load_state_dict"),
        *((one, pl.Callback, "on_load_checkpoint") for one in trainer.callbacks if one not in _averagers(trainer)),
    ]
    return [f"{type(owner).__name__}.{hook}" for owner, base, hook in hooks if _overrides(owner, base, hook)]


def _averagers(trainer: Any) -> list[WeightAveraging]:
    return [one for one in trainer.callbacks if isinstance(one, WeightAveraging)]


def _overrides(owner: object, base: type, name: str) -> bool:
    return isinstance(owner, base) and getattr(type(owner), name) is not getattr(base, name)
