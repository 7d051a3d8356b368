"""The bundled trainer's flags."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

DEFAULT_GLOBAL_BATCH_SIZE = 32
DEFAULT_STEPS = 300
CHAT_CONTEXT = 1024
_SHAPE = ("layers", "width", "heads")


class InputError(Exception):
    """A mistake in the flags or the data, told in one line."""


@dataclass(frozen=True)
class Options:
    data: Sequence[str]
    text_field: str | None
    model: str | None
    lora: int | None
    layers: int
    width: int
    heads: int
    context: int
    dropout: float
    precision: Literal["fp32", "bf16", "fp16"]
    eval_every: int
    learning_rate: float
    global_batch_size: int | None
    max_micro_batch_size: int | None
    steps: int | None
    epochs: int | None
    seed: int | None
    output: Path | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_options(arguments: Sequence[str], default_context: int = 64) -> Options:
    positive = _number(int, 1, math.inf, "a whole number of at least 1")
    natural = _number(int, 0, 2**63, "a whole number from 0 to 2^63 - 1")
    fraction = _number(float, 0, 1, "a number of at least 0 and below 1")
    rate = _number(float, math.ulp(0), math.inf, "a number above 0")
    parser = _Parser(
        prog="python -m steadystep.workloads.gpt", description="Train a small byte-level GPT, or fine-tune a model."
    )

    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="files, folders or patterns, on a disk or in a bucket (default: Python's language reference)",
    )
    add(
        "--text-field",
        metavar="NAME",
        help="the field or column with the text or the chat (default: text, or messages)",
    )
    add("--eval-every", type=natural, default=100, metavar="STEPS", help="0: only at the end (default: %(default)s)")

    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="NAME", help="fine-tune this Hugging Face causal language model, or the one in this folder")
    add("--lora", type=positive, nargs="?", const=16, metavar="RANK", help="train only LoRA adapters (rank: 16)")
    add("--layers", type=positive, default=2, help="default: %(default)s")
    add("--width", type=positive, default=64, help="default: %(default)s")
    add("--heads", type=positive, default=4, help="default: %(default)s")
    add(
        "--context",
        type=positive,
        default=default_context,
        help=f"bytes, or with --model tokens, in a sample (default: %(default)s; for chats {CHAT_CONTEXT})",
    )
    add("--dropout", type=fraction, default=0.0, help="default: %(default)s")
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: %(default)s")

    add = parser.add_argument_group("without a job", "A TrainingJob's own settings win over these.").add_argument
    add("--learning-rate", type=rate, metavar="RATE", help="constant (default: 3e-3; --model: 5e-5; --lora: 2e-4)")
    add("--global-batch-size", type=positive, metavar="SAMPLES", help=f"default: {DEFAULT_GLOBAL_BATCH_SIZE}")
    add("--max-micro-batch-size", type=positive, metavar="SAMPLES", help="default: no limit")
    add("--steps", type=positive, help=f"default: {DEFAULT_STEPS}")
    add("--epochs", type=positive, help="in place of --steps")
    add("--seed", type=natural, help="default: 0")
    add("--output", type=Path, metavar="DIR", help="where the log, the checkpoints and the model go")

    given = parser.parse_args(arguments)
    given.learning_rate = given.learning_rate or (2e-4 if given.lora else 5e-5 if given.model else 3e-3)
    options = Options(**vars(given))
    if options.model and any(getattr(options, name) != parser.get_default(name) for name in _SHAPE):
        raise InputError("--layers, --width and --heads do not go with --model, which has a shape of its own")
    if options.lora and not options.model:
        raise InputError("--lora needs --model, the pretrained model to adapt")
    if options.width % options.heads:
        raise InputError(f"--width {options.width} must be a multiple of --heads {options.heads}")
    if not options.model:
        _check_fits(options)
    if options.steps and options.epochs:
        raise InputError("give --steps or --epochs, not both")
    return options


def _check_fits(options: Options) -> None:
    """Linux may promise the memory, and then kill the process for using it."""
    weights = options.width * (12 * options.layers * options.width + options.context)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 4 * weights > memory:
        raise InputError(
            f"--width {options.width}, --layers {options.layers} and --context {options.context} make a model "
            f"that does not fit in this machine's {memory / 2**30:.0f} GiB of memory"
        )


def _number(kind: Callable[[str], float], least: float, below: float, wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < below:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse
