"""`steadystep compare`: whether two output folders hold the same experiment."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Annotated

import typer

from steadystep.contract.output import COMPLETED, RUN, Completion, RunInfo
from steadystep.contract.steplog import StepRecord
from steadystep.store import locate
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.runs.step_log import read_steps
from steadystep_operator.cli.runs.stored import read_stored

DEFAULT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Verdict:
    """How far two step logs agree."""

    equal_steps: int
    largest_loss_gap: float
    differences: list[str]  # in the step after the equal ones
    next_step: int  # its number, which a gap in both logs puts beyond their count


def compare(
    one: Annotated[str, typer.Argument(metavar="DIR", help="A run's output folder.")],
    other: Annotated[str, typer.Argument(metavar="DIR", help="Another run's.")],
    tolerance: Annotated[
        float | None,
        typer.Option(help="How far apart the losses of a step may be. By default 1e-4, or 0 for two Bitwise runs."),
    ] = None,
) -> None:
    """Find the first step at which two runs differ. Exits 1 if they do."""
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"--tolerance: should be 0 or more, not {tolerance}")
    first, second = locate(one), locate(other)
    runs = [read_stored(folder / RUN, RunInfo) for folder in (first, second)]
    bitwise = all(run is not None and run.experiment.bitwise for run in runs)
    if tolerance is None:
        tolerance = 0 if bitwise else DEFAULT_TOLERANCE

    verdict = compare_steps(read_steps(first), read_steps(second), tolerance)
    if not verdict.equal_steps and not verdict.differences:
        raise UsageError("neither run has finished a step, so there is nothing to compare")
    ends = [read_stored(folder / COMPLETED, Completion) for folder in (first, second)]
    hashes = [end.weights_sha256 for end in ends if end] if all(ends) else []
    # A tolerance above 0 says that rounding is expected, so the weights' bits cannot be held against the runs.
    weights_differ = bitwise and tolerance == 0 and len(set(hashes)) > 1

    if verdict.differences:
        lines = [f"The runs differ at step {verdict.next_step}:", *(f"  {line}" for line in verdict.differences)]
    elif weights_differ:
        lines = [f"The runs differ in their final weights, though all {verdict.equal_steps} steps match."]
    else:
        lines = [
            f"The runs match in all {verdict.equal_steps} steps: lr, samples and dataDigest are equal, "
            f"and the loss is within {verdict.largest_loss_gap:.2g} (tolerance {tolerance:g})."
        ]
    if hashes:
        lines += ["SHA-256 of the final weights:", f"  {hashes[0]}  {first}", f"  {hashes[1]}  {second}"]
    print(printable("\n".join(lines)))
    if verdict.differences or weights_differ:
        raise typer.Exit(1)


def compare_steps(first: Iterator[StepRecord], second: Iterator[StepRecord], tolerance: float) -> Verdict:
    equal, largest_gap, number = 0, 0.0, 1
    for ours, theirs in zip_longest(first, second):
        if ours is None or theirs is None:
            lengths = [equal + bool(step) + sum(1 for _ in rest) for step, rest in ((ours, first), (theirs, second))]
            return Verdict(equal, largest_gap, [f"length: {lengths[0]} steps against {lengths[1]}"], number)
        if ours.step == theirs.step:
            number = ours.step
        differences = [
            f"{name}: {mine} against {other}"
            for name, mine, other in (
                ("step", ours.step, theirs.step),
                ("lr", ours.lr, theirs.lr),
                ("samples", ours.samples, theirs.samples),
                ("dataDigest", ours.data_digest, theirs.data_digest),
            )
            if mine != other
        ]
        gap = _loss_gap(ours.loss, theirs.loss)
        if gap > tolerance:
            losses = ["not finite" if loss is None else loss for loss in (ours.loss, theirs.loss)]
            differences.append(f"loss: {losses[0]} against {losses[1]} (tolerance {tolerance:g})")
        if differences:
            return Verdict(equal, largest_gap, differences, number)
        equal, largest_gap, number = equal + 1, max(largest_gap, gap), number + 1
    return Verdict(equal, largest_gap, [], number)


def _loss_gap(first: float | None, second: float | None) -> float:
    if first is None or second is None:
        return 0 if first is second else math.inf
    return abs(first - second)
