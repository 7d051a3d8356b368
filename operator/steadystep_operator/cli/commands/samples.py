"""`steadystep samples`: which samples a step trained on."""

import sys
from typing import Annotated

import typer

from steadystep.contract.order import data_digest
from steadystep.store import locate
from steadystep_operator.cli.runs.planned_samples import planned_samples


def samples(
    place: Annotated[str, typer.Argument(metavar="DIR", help="A run's output folder.")],
    step: Annotated[int, typer.Option(metavar="K", min=1, help="A step in its log.")],
) -> None:
    """Print a step's dataset indexes, one a line. Exits 1 if they are not those of the log."""
    record, planned = planned_samples(locate(place), step)
    if data_digest(number for number, _ in planned) != record.data_digest:
        print(f"error: the log's dataDigest of step {step} is not that of the planned samples", file=sys.stderr)
        raise typer.Exit(1)
    print(*(text for _, text in planned), sep="\n")
