"""Steadystep in the Lightning `Trainer`."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch.utils.data import DataLoader

from steadystep.contract import env
from steadystep.integrations.epochs import Epochs
from steadystep.integrations.feed import Place
from steadystep.integrations.rates import Rates
from steadystep.integrations.session import Session
from steadystep.training.errors import Refusal
from steadystep.training.linking import refusals_reported

__all__ = ["Trainer"]


class Trainer(pl.Trainer):
    """Takes the devices, the batch, the length and the data order from the job, and resumes by itself.

    Outside a job they are what the arguments and the DataLoader say.
    """

    def __init__(self, **options: Any) -> None:
        if env.SETTINGS in os.environ:
            options |= {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ[env.NUM_NODES])}
            rank_zero_only.rank = int(os.environ["RANK"])  # it was read at import, which may have been launches ago
        super().__init__(**options)
        self._steps: _Steps | None = None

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
        if isinstance(train_dataloaders, pl.LightningDataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        owner: Any = datamodule or model
        stock = owner.train_dataloader if train_dataloaders is None else lambda: train_dataloaders
        self._steps = steps = _Steps(self, stock)
        # A method is called only after `setup`, which is where a dataset is usually made.
        owner.train_dataloader = steps.dataloader
        self.strategy.training_step = functools.partial(steps.weighed, self.strategy.training_step)
        self.callbacks.insert(0, steps)
        try:
            super().fit(model, None, val_dataloaders, datamodule, **options)
        finally:
            self.callbacks.remove(steps)
            del owner.train_dataloader, self.strategy.training_step


def _check(trainer: Trainer, model: pl.LightningModule, ckpt_path: Any) -> None:
    if ckpt_path:
        raise Refusal("Leave out ckpt_path: a run resumes by itself from its output folder.")
    if type(trainer.strategy) not in (DDPStrategy, SingleDeviceStrategy):
        raise Refusal(f"{type(trainer.strategy).__name__} is not supported: use the strategy ddp, or auto.")
    if not model.automatic_optimization:
        raise Refusal("Manual optimization is not supported: a step must be one update of one optimizer.")
    if trainer.limit_train_batches != 1.0 or trainer.reload_dataloaders_every_n_epochs:
        raise Refusal("limit_train_batches and reload_dataloaders_every_n_epochs would change the job's data order.")


class _Steps(pl.Callback):
    session: Session

    def __init__(self, trainer: Trainer, stock: Callable[[], Any]) -> None:
        self._trainer, self._stock = trainer, stock
        self._passes_behind = 0  # of the epoch in which this process took the run up

    def dataloader(self) -> Epochs:
        trainer, stock = self._trainer, self._stock()
        with refusals_reported():
            if not isinstance(stock, DataLoader):
                raise Refusal(f"The training data must be one DataLoader, not a {type(stock).__name__}.")
        self.session = session = Session(
            stock.dataset,
            stock.collate_fn,
            Place(trainer.global_rank, trainer.world_size, trainer.strategy.root_device),
            {} if env.SETTINGS in os.environ else self._experiment(stock),
            output_dir=None if env.OUTPUT_DIR in os.environ else trainer.log_dir,
            loader_workers=stock.num_workers,
        )
        timeline = session.timeline
        trainer.accumulate_grad_batches = session.feed.passes_per_step
        trainer.fit_loop.epoch_loop.max_steps = timeline.total_steps
        trainer.fit_loop.max_epochs = timeline.span(timeline.total_steps).epoch
        return Epochs(session, self._catch_up)

    def weighed(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.session.begin_pass()
        output = training_step(*args, **kwargs)
        if output is None:
            return None
        outputs = output if isinstance(output, Mapping) else {"loss": output}
        loss = self.session.weigh(outputs["loss"], "training_step")
        return {**outputs, "loss": loss * self._trainer.accumulate_grad_batches}  # Lightning divides by that

    def on_train_start(self, trainer: Any, module: pl.LightningModule) -> None:
        session, configs = self.session, trainer.lr_scheduler_configs
        stepwise = [one.scheduler for one in configs if (one.interval, one.frequency) == ("step", 1)]
        others = [one.scheduler for one in configs if one.scheduler not in stepwise]
        with session.refusals_reported():
            settings = session.options.experiment.learning_rate
            rates = Rates(trainer.optimizers[0], settings, session.timeline.total_steps, None, stepwise, others)
        callbacks = {
            one.state_key: one for one in trainer.callbacks if type(one).state_dict is not pl.Callback.state_dict
        }
        session.start(module, rates, getattr(trainer.precision_plugin, "scaler", None), callbacks)

        done, loop = session.steps_done, trainer.fit_loop
        epochs, steps_in_epoch = divmod(done, session.timeline.steps_per_epoch)
        self._passes_behind = steps_in_epoch * session.feed.passes_per_step
        loop.epoch_loop._batches_that_stepped = done
        _set(loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, done)
        _set(loop.epoch_loop.batch_progress.total, done * session.feed.passes_per_step)
        for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
            _set(tracker, epochs)
        trainer.should_stop |= session.finished

    def on_after_backward(self, trainer: Any, module: pl.LightningModule) -> None:
        self.session.end_pass()

    def on_validation_start(self, trainer: Any, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.session.end_step()  # so that the step is not lost if a peer is

    def on_train_end(self, trainer: Any, module: pl.LightningModule) -> None:
        self.session.conclude()

    def _catch_up(self) -> None:
        """Not before the first batch is asked for: Lightning zeroes these counters as an epoch begins."""
        loop: Any = self._trainer.fit_loop
        _set(loop.epoch_loop.batch_progress.current, self._passes_behind)
        loop._data_fetcher.fetched, self._passes_behind = self._passes_behind, 0

    def _experiment(self, stock: DataLoader[Any]) -> dict[str, Any]:
        trainer, micro = self._trainer, stock.batch_size or 1
        return {
            "global_batch_size": micro * trainer.accumulate_grad_batches * trainer.world_size,
            "max_micro_batch_size": micro,
            **({"steps": trainer.max_steps} if trainer.max_steps > 0 else {"epochs": trainer.max_epochs}),
            "seed": int(os.environ.get("PL_GLOBAL_SEED", "0")),
            "drop_last": stock.drop_last,
        }


def _set(tracker: Any, count: int) -> None:
    tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))
