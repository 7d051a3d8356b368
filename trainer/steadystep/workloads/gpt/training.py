"""The training script proper. Nothing in it depends on the number of workers."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import steadystep
from steadystep.contract import env
from steadystep.data import Stream
from steadystep.training.base.errors import Refusal
from steadystep.workloads.gpt.corpus.shards import Shard, ShardedWindows
from steadystep.workloads.gpt.corpus.split import Split
from steadystep.workloads.gpt.corpus.spool import SpooledChats
from steadystep.workloads.gpt.model import GPT
from steadystep.workloads.gpt.objectives import AnswersOnly, Logits, NextUnit
from steadystep.workloads.gpt.options import DEFAULT_GLOBAL_BATCH_SIZE, DEFAULT_STEPS, InputError, Options
from steadystep.workloads.gpt.origin import Origin

_SHUFFLE_BUFFER = 10_000  # samples, of a corpus that is streamed


def seed_weights(options: Options) -> None:
    torch.manual_seed(int(os.environ.get("STEADYSTEP_SEED", options.seed or 0)))


def is_fully_sharded() -> bool:
    return env.SETTINGS in os.environ and env.job_settings(os.environ).sharding == "Full"


def train_from_scratch(options: Options, split: Split) -> None:
    seed_weights(options)
    model = GPT(
        layers=options.layers,
        width=options.width,
        heads=options.heads,
        context=options.context,
        dropout=options.dropout,
    )
    train(model, nn.Module.__call__, options, split)


def train(model: nn.Module, logits: Logits, options: Options, split: Split) -> bool:
    """Returns whether this is the main worker."""
    objective = (AnswersOnly if isinstance(split.training, SpooledChats) else NextUnit)(logits, split.typecode)
    loss: Callable[[Any, Any], Any] = objective.loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=options.learning_rate, betas=(0.9, 0.95))
    samples = _stream(split.training) if isinstance(split.training, ShardedWindows) else split.training
    # A spooled sample is one small read. The stores' client hangs in a process that is forked after its first use.
    forks_readers = isinstance(split.training, ShardedWindows) and split.training.is_local
    with _refusals_explained():
        run = steadystep.Run(
            model,
            optimizer,
            samples,
            collate_fn=objective.collate,
            max_grad_norm=1.0,
            precision=options.precision,
            state={"origin": Origin(options, split.digest, model)},
            loader_workers=None if forks_readers else 0,
            **_run_settings(options),
        )

    def report(label: str) -> None:
        metrics = run.evaluate(split.held_out, lambda model, batch: {"loss": loss(model, batch)})
        if run.is_main:
            print(f"{label}: held-out loss {metrics['loss']:.4f}", flush=True)

    with _refusals_explained():
        if options.model and run.is_main:
            report("pretrained")
        for step in run.train(loss):
            if step.number == 1 and run.is_main:
                _introduce(model, split)
            if options.eval_every and step.number % options.eval_every == 0:
                report(f"step {step.number}")
    if run.is_main and not is_fully_sharded():  # below the loop, a worker evaluates alone
        report("final")
    return run.is_main


def _stream(windows: ShardedWindows) -> Stream:
    def read(shard: Shard) -> Iterator[bytes]:
        try:
            yield from windows.read(shard)
        except InputError as error:
            raise Refusal(str(error)) from None  # which the library does not try again

    return Stream(windows.shards, read, _SHUFFLE_BUFFER)


def _introduce(model: nn.Module, split: Split) -> None:
    print(split.report.read, flush=True)
    for warning in split.report.warnings:
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    size, samples = sum(parameter.numel() for parameter in model.parameters()), split.training
    count = (
        f"samples streamed from {len(samples.shards):,} shards"
        if isinstance(samples, ShardedWindows)
        else f"{len(samples):,} samples"
    )
    print(f"{size:,} parameters, {count}, {len(split.held_out):,} more held out", flush=True)


@contextlib.contextmanager
def _refusals_explained() -> Iterator[None]:
    try:
        yield
    except ValueError as refusal:
        # Of a checkpoint that does not fit, torch lists every tensor.
        raise InputError(" ".join(map(str.strip, str(refusal).splitlines()[:2]))) from None


def _run_settings(options: Options) -> dict[str, Any]:
    """Only what the user asked for, so that no default contradicts a job."""
    settings: dict[str, Any] = {
        "global_batch_size": options.global_batch_size,
        "max_micro_batch_size": options.max_micro_batch_size,
        "steps": options.steps,
        "epochs": options.epochs,
        "seed": options.seed,
        "output_dir": options.output,
    }
    if "STEADYSTEP_GLOBAL_BATCH_SIZE" not in os.environ:
        settings["global_batch_size"] = options.global_batch_size or DEFAULT_GLOBAL_BATCH_SIZE
        settings["steps"] = None if options.epochs else options.steps or DEFAULT_STEPS
    return {name: value for name, value in settings.items() if value is not None}
