"""`steadystep samples`: which samples a step trained on."""

import sys
from typing import Annotated

import typer

from steadystep.contract.order import EpochOrder, data_digest
from steadystep.contract.output import RUN, RunInfo
from steadystep.contract.timeline import Timeline
from steadystep.store import locate
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.runs.step_log import read_steps
from steadystep_operator.cli.runs.stored import read_stored


def samples(
    place: Annotated[str, typer.Argument(metavar="DIR", help="A run's output folder.")],
    step: Annotated[int, typer.Option(metavar="K", min=1, help="A step in its log.")],
) -> None:
    """Print a step's dataset indexes, one a line. Exits 1 if they are not those of the log."""
    folder, epoch, start, last = locate(place), 0, 0, 0
    for record in read_steps(folder, may_be_torn=True):
        epoch, start = record.epoch, start if record.epoch == epoch else 0
        if record.step == step:
            break
        start, last = start + record.samples, record.step
    else:
        raise UsageError(f"--step: the log in {folder} has no step {step}; its last is {last}")
    if (run := read_stored(folder / RUN, RunInfo)) is None or run.experiment.samples is None:
        raise UsageError(f"{folder}: has no {RUN}, which holds the dataset's length and the seed")
    experiment, length = run.experiment, run.experiment.samples
    if not experiment.adaptive:  # or only the log knows how large the steps before were
        start = Timeline(experiment, length).span(step).start
    order = EpochOrder(length, experiment.seed, epoch)
    indexes = [order[position] for position in range(start, min(start + record.samples, length))]
    if data_digest(indexes) != record.data_digest:
        print(f"error: the log's dataDigest of step {step} is not that of the planned samples", file=sys.stderr)
        raise typer.Exit(1)
    print(*indexes, sep="\n")
