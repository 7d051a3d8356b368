"""The training script proper. Nothing in it depends on the number of workers."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import steadystep
from steadystep.workloads.gpt.corpus import Split
from steadystep.workloads.gpt.model import GPT
from steadystep.workloads.gpt.options import DEFAULT_GLOBAL_BATCH_SIZE, DEFAULT_STEPS, InputError, Options
from steadystep.workloads.gpt.origin import Origin


class Windows(Dataset[Tensor]):
    """Consecutive runs of `context` bytes or tokens, each with the one that follows it."""

    def __init__(self, text: memoryview, context: int) -> None:
        self._text = text
        self._context = context

    def __len__(self) -> int:
        return (len(self._text) - 1) // self._context

    def __getitem__(self, index: int) -> Tensor:
        start = index * self._context
        return torch.from_numpy(np.array(self._text[start : start + self._context + 1], dtype=np.int64))


def train_from_scratch(options: Options, split: Split) -> None:
    torch.manual_seed(int(os.environ.get("STEADYSTEP_SEED", options.seed or 0)))
    model = GPT(
        layers=options.layers,
        width=options.width,
        heads=options.heads,
        context=options.context,
        dropout=options.dropout,
    )
    train(model, nn.Module.__call__, options, split)


def train(model: nn.Module, logits: Callable[[Any, Tensor], Tensor], options: Options, split: Split) -> bool:
    """Returns whether this is the main worker."""

    def loss(model: nn.Module, windows: Tensor) -> Tensor:
        return functional.cross_entropy(logits(model, windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, betas=(0.9, 0.95))
    samples, held_out = Windows(split.training, options.context), Windows(split.held_out, options.context)
    with _refusals_explained():
        run = steadystep.Run(
            model,
            optimizer,
            samples,
            max_grad_norm=1.0,
            precision=options.precision,
            state={"origin": Origin(options, split.training)},
            loader_workers=0,  # a sample is a slice of memory
            **_run_settings(options),
        )

    def report(label: str) -> None:
        metrics = run.evaluate(held_out, lambda model, windows: {"loss": loss(model, windows)})
        if run.is_main:
            print(f"{label}: held-out loss {metrics['loss']:.4f}", flush=True)

    with _refusals_explained():
        for step in run.train(loss):
            if step.number == 1 and run.is_main:
                size = sum(parameter.numel() for parameter in model.parameters())
                print(f"{size:,} parameters, {len(samples):,} samples, {len(held_out):,} more held out", flush=True)
            if options.eval_every and step.number % options.eval_every == 0:
                report(f"step {step.number}")
    if run.is_main:  # below the loop, a worker evaluates alone
        report("final")
    return run.is_main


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
