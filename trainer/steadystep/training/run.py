"""The public API: `Run` and `Step`, and the names that go with them."""

import contextlib
import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from steadystep.contract import env
from steadystep.contract.settings import Reproducibility, Sharding, Verification
from steadystep.contract.steplog import SkipReason
from steadystep.training.base.device import ComputeDevice, Precision, choose_device, pin_arithmetic
from steadystep.training.base.errors import Refusal
from steadystep.training.base.options import resolve_options
from steadystep.training.base.validation import check_model
from steadystep.training.data.fetching import Collate
from steadystep.training.data.loading import Loader, LoaderOptions
from steadystep.training.data.orders import Order
from steadystep.training.data.streams.timeline import STREAM_LENGTH
from steadystep.training.data.training_data import TrainingData
from steadystep.training.elastic.context import LoopContext
from steadystep.training.link.base import Link
from steadystep.training.link.opening import open_link, refusals_reported
from steadystep.training.link.trackers import Tracker
from steadystep.training.loop.evaluation import MetricFunction, evaluate
from steadystep.training.loop.executor import LossFunction
from steadystep.training.loop.exits import StepIterator, body
from steadystep.training.loop.loop import Loop
from steadystep.training.optim.adaptive_batch import BatchSizeTuner
from steadystep.training.optim.losses import Loss
from steadystep.training.optim.plateau import PlateauGuard
from steadystep.training.optim.several import as_one
from steadystep.training.optim.update import SchedulerFactory, Updater, build_schedulers
from steadystep.training.sharding import fsdp
from steadystep.training.sharding.holdings import Holdings
from steadystep.training.sharding.independence import check_independence
from steadystep.training.state.training_state import TrainingState
from steadystep.training.storage.resuming import check_folder

__all__ = ["Loss", "Run", "Step", "Tracker"]


@dataclass(frozen=True)
class Step:
    """A finished step: one optimizer update of the whole job."""

    number: int  # counts from 1
    loss: float  # the mean over the global batch; NaN if that is not a finite number
    lr: float  # the rate that this step used, in the first parameter group
    world_size: int
    skipped: SkipReason | None = None  # why the weights were not updated
    grad_norm: float = math.nan  # before clipping; NaN if that is not a finite number
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)  # of a Loss, over the global batch


class Run:
    """Trains a model so that the experiment is the same at any number of workers.

    The arguments from `global_batch_size` to `output_dir` are for running under plain python or torchrun.
    In a TrainingJob the job's settings take their place.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        dataset: Any,
        *,
        order: Order | None = None,
        collate_fn: Collate | None = None,
        scheduler: SchedulerFactory | None = None,
        max_grad_norm: float | None = None,
        state: Mapping[str, Any] | None = None,
        keep_best: tuple[str, Literal["min", "max"]] | None = None,
        precision: Precision = "fp32",
        loader_workers: int | None = None,
        global_batch_size: int | None = None,
        max_micro_batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
        reproducibility: Reproducibility | None = None,
        verification: Verification | None = None,
        sharding: Sharding | None = None,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._link: Link | None = None
        self._loop: Loop | None = None
        self._training = False
        arguments = {
            "global_batch_size": global_batch_size,
            "max_micro_batch_size": max_micro_batch_size,
            "epochs": epochs,
            "steps": steps,
            "seed": seed,
            "drop_last": drop_last,
            "reproducibility": reproducibility,
            "verification": verification,
            "sharding": sharding,
        }
        with self._refusals_reported():
            optimizer = as_one(optimizer)
            data, loader = TrainingData(dataset, order), LoaderOptions(0 if loader_workers is None else loader_workers)
            options = resolve_options(arguments, output_dir, data.samples, data.order, data.values)
            experiment, extras = options.experiment, state or {}
            check_model(model, may_be_sharded=options.sharding == "Full")
            tuner = (
                BatchSizeTuner(experiment, data.samples, optimizer) if experiment.adaptive and data.samples else None
            )
            timeline = tuner.timeline if tuner else data.timeline(experiment, loader_workers)
            if scheduler and timeline.is_open_ended:
                raise Refusal(f"scheduler needs the run's length, and a stream's is not known. {STREAM_LENGTH}.")
            if options.output_dir and env.AGENT not in os.environ:  # in a job, one odd joiner must not fail it
                check_folder(options.output_dir, experiment, options.job.start_from)
            if experiment.bitwise:
                pin_arithmetic()
            compute = ComputeDevice(model, choose_device(model), precision)
            if options.sharding == "Full":
                limits = options.job.device_micro_batch_size
                fsdp.check_job(options, {"precision fp16": precision == "fp16", "maxMicroSizeByProduct": limits})
                fsdp.shard(model, optimizer, compute.device)
            compute.move(model, optimizer, extras.values())
            if options.sharding == "Optimizer":
                check_independence(optimizer)
            plateau = PlateauGuard(optimizer, extras.values(), job_sets_rate=experiment.learning_rate is not None)
            built = build_schedulers(optimizer, scheduler, experiment.learning_rate, timeline.base_steps)
            updater = Updater(optimizer, built, max_grad_norm, compute)
            parts = updater.stateful_parts | ({"adaptive batch": timeline} if tuner else {})
            parts |= {} if data.samples else {"stream": timeline}
            whole = TrainingState(model, optimizer, parts, extras, is_sharded=bool(options.sharding))
            self._context = LoopContext(
                options=options,
                timeline=timeline,
                device=compute.device,
                model=model,
                dataset=dataset,
                fetcher=data.fetcher(experiment, timeline, collate_fn),
                compute=compute,
                updater=updater,
                state=whole,
                holdings=Holdings(whole, compute.device) if options.sharding == "Optimizer" else None,
                loader=loader if data.samples else LoaderOptions(),
                tuner=tuner,
                plateau=plateau,
            )
            self._context.state.evaluations.keep_best(keep_best)

    @property
    def device(self) -> torch.device:
        """Where the model is, and where batches are put."""
        return self._context.device

    @property
    def is_main(self) -> bool:
        """True on one worker, the longest-lived. It can change between steps."""
        return self._loop.is_main if self._loop else os.environ.get("RANK", "0") == "0"

    def train(self, loss_fn: LossFunction, *, encode: LossFunction | None = None) -> Iterator[Step]:
        """Train to the end, yielding on every worker after each step.

        `loss_fn(model, batch)` returns the mean loss over the batch's samples, (summed loss, count), or a Loss.
        With `encode(model, batch)`, which returns tensors with a row for each sample, it is given the whole step's.
        """
        return StepIterator(self._train(loss_fn, encode), self._leave)

    def stop(self) -> None:
        """Complete the run at this step, once the loop's body has ended. Every worker must call it."""
        with self._refusals_reported():
            if not (self._loop and self._training):
                raise Refusal("run.stop() belongs in the body of the loop over run.train.")
            self._loop.stop()

    def evaluate(self, dataset: Any, metric_fn: MetricFunction) -> dict[str, float]:
        """Average `metric_fn(model, batch)`, a dict of means or (sum, count) pairs, over a dataset.

        In the loop's body every worker must call it, and they share the work. Elsewhere it runs on the caller alone.
        """
        with self._refusals_reported():
            if self._loop and self._training:
                return self._loop.evaluate(dataset, metric_fn)
            experiment = self._context.options.experiment
            limit = experiment.max_micro_batch_size or experiment.global_batch_size
            results = evaluate(self._context, dataset, metric_fn, limit, None)
            if self._loop:
                self._loop.record_late_evaluation(results)
            else:  # a resume or a joiner gets the run's own in its place
                self._context.state.evaluations.add(0, results, may_be_best=False)
            return results

    def _train(self, loss_fn: LossFunction, encode: LossFunction | None) -> Generator[Step, None, None]:
        with self._refusals_reported(), self._started(loss_fn, encode) as loop:
            for record in loop.steps():
                loss, norm = _or_nan(record.loss), _or_nan(record.grad_norm)
                metrics = {name: _or_nan(value) for name, value in (record.metrics or {}).items()}
                with body(loop.exit, self._leave):
                    yield Step(record.step, loss, record.lr, record.world_size, record.skipped, norm, metrics)

    @contextlib.contextmanager
    def _started(self, loss_fn: LossFunction, encode: LossFunction | None) -> Iterator[Loop]:
        if self._link:
            raise Refusal("A Run trains once: one loop over `train` covers all of its epochs.")
        if encode and self._context.tuner:
            raise Refusal("spec.batch.adaptive: with `encode` the loss depends on the batch's size, so that is fixed.")
        if self._context.options.sharding == "Full":
            fsdp.check_job(self._context.options, {"`encode`": encode})
        with contextlib.ExitStack() as cleanup:
            # Forked first: a loader that inherited a peer's socket would hide this worker's death from that peer.
            loader = Loader(self._context.fetcher, self._context.loader, pin_memory=self.device.type == "cuda")
            cleanup.callback(loader.close)
            loader.start()
            if streams := self._context.streams:
                cleanup.callback(streams.pool.close)
                streams.pool.start()
            self._link = open_link()
            cleanup.callback(self._link.restore_signals)
            self._loop = Loop(self._context, loss_fn, encode, loader, self._link)
            cleanup.callback(self._loop.close)
            self._training = True
            try:
                yield self._loop
            finally:
                self._training = False

    def _leave(self) -> None:
        assert self._loop is not None
        self._loop.exit.leave()

    def _refusals_reported(self) -> contextlib.AbstractContextManager[None]:
        return refusals_reported(lambda: self._link)


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
