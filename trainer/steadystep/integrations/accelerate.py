"""Steadystep in a loop that is written with Accelerate."""

import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import send_to_device
from torch import nn

from steadystep.contract.settings import Sharding, Verification
from steadystep.integrations._core.feed import ProcessRank
from steadystep.integrations._core.schedulers import SchedulerTracker, follows_a_metric, refuse_plateau
from steadystep.integrations._core.session import Session
from steadystep.training.base.errors import Refusal
from steadystep.training.data.fetching import Collate
from steadystep.training.data.loading import LoaderOptions
from steadystep.training.data.orders import Order
from steadystep.training.link.opening import refusals_reported
from steadystep.training.loop.exits import StepIterator, body
from steadystep.training.optim.update import SchedulerFactory

__all__ = ["Run"]


class Run:
    """Takes the place of the training DataLoader and the scheduler. Pass the model and the optimizer as prepared.

    The other arguments are those of `steadystep.Run`.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: Any,
        *,
        order: Order | None = None,
        collate_fn: Collate | None = None,
        scheduler: SchedulerFactory | None = None,
        state: Mapping[str, Any] | None = None,
        loader_workers: int | None = None,
        global_batch_size: int | None = None,
        max_micro_batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
        verification: Verification | None = None,
        sharding: Sharding | None = None,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        arguments = {
            "global_batch_size": global_batch_size,
            "max_micro_batch_size": max_micro_batch_size,
            "epochs": epochs,
            "steps": steps,
            "seed": seed,
            "drop_last": drop_last,
            "verification": verification,
            "sharding": sharding,
        }
        with refusals_reported():
            loader = LoaderOptions(loader_workers or 0, sets_epoch=True)
        self._accelerator, self._stopping = accelerator, False
        self._session = session = Session(
            dataset, collate_fn, rank_of(accelerator), arguments, output_dir, loader, order, can_shard=True
        )
        accelerator.gradient_accumulation_steps = session.feed.accumulation_steps
        # Or a prepared DataLoader that was left at its last batch would make every later micro-batch end a step.
        accelerator.gradient_state.plugin_kwargs["sync_with_dataloader"] = False
        with session.refusals_reported():
            check_data_parallel(accelerator)
            if session.is_sharded and isinstance(model, nn.parallel.DistributedDataParallel):
                raise Refusal("Under sharding Full, leave the model out of accelerator.prepare: the Run shards it.")
            settings, own = session.options.experiment.learning_rate, getattr(optimizer, "optimizer", optimizer)
            theirs = [getattr(prepared, "scheduler", prepared) for prepared in accelerator._schedulers]
            for name, one in (state or {}).items() if settings and not theirs else ():
                if follows_a_metric(one) and getattr(one, "optimizer", None) in (optimizer, own):
                    refuse_plateau(f"the {type(one).__name__} in state[{name!r}]")
            rates = SchedulerTracker(own, settings, self.total_steps, scheduler, stepwise=theirs)
        for prepared, one in zip(accelerator._schedulers, theirs, strict=True):
            if follows_a_metric(one):
                prepared.split_batches = True  # or each metric would use up its patience once for each process
        session.start(accelerator.unwrap_model(model), rates, accelerator.scaler, state or {})

    @property
    def step(self) -> int:
        """The step that the current batch belongs to. Counts from 1."""
        return min(self._session.steps_done + 1, self.total_steps)

    @property
    def total_steps(self) -> int:
        return self._session.timeline.total_steps

    def batches(self) -> Iterator[Any]:
        """This process's micro-batches, on its device, from where the run stands to the end of its last epoch."""
        return StepIterator(self._batches(), self._leave)

    def backward(self, loss: torch.Tensor | tuple[torch.Tensor, Any]) -> None:
        """In place of `accelerator.backward`. Takes the mean over the batch's samples, or (summed loss, count)."""
        weighed = self._session.weigh(loss, "The loss that is given to backward")
        self._accelerator.backward(weighed * self._accelerator.gradient_accumulation_steps)  # it divides by that
        self._session.end_micro_batch()

    def stop(self) -> None:
        """Complete the run at the last whole step. Every process must call it."""
        self._stopping = True

    def _batches(self) -> Generator[Any, None, None]:
        session = self._session
        while not session.finished:
            for batch in session.rest_of_epoch():
                session.begin_micro_batch()
                with body(session.exit, self._leave):
                    yield send_to_device(batch, self._accelerator.device, non_blocking=True)
                if self._stopping:
                    session.conclude()
                    return

    def _leave(self) -> None:
        self._session.leave_loop(stopped=self._stopping)


def rank_of(accelerator: Accelerator) -> ProcessRank:
    return ProcessRank(accelerator.process_index, accelerator.num_processes, accelerator.device)


def check_data_parallel(accelerator: Accelerator) -> None:
    kind = accelerator.distributed_type
    if kind is DistributedType.FSDP:
        raise Refusal("Accelerate's own FSDP is not supported. Start without it, and set sharding to Full.")
    if kind is not DistributedType.NO and not kind.value.startswith("MULTI_"):
        raise Refusal(f"{kind.value} is not supported: every worker must hold the whole model and optimizer.")
