"""A run's step log as arrays, and those thinned out to what a picture can show."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steadystep.store import Location
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.runs.evaluations import read_evaluations
from steadystep_operator.cli.runs.step_log import Quantities, quantities, read_steps

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Curves:
    steps: Values
    values: dict[str, Values]  # by the names in Quantities; NaN where a step has none
    named: dict[str, tuple[Values, Values]]  # the script's own, by title, each with its steps

    def resizes(self) -> list[tuple[int, int, int]]:
        """For each, the last step before it, and the workers before and after."""
        workers = self.values["workers"]
        return [
            (int(self.steps[at]), int(workers[at]), int(workers[at + 1])) for at in np.flatnonzero(np.diff(workers))
        ]


@dataclass(frozen=True)
class Thinned:
    """A curve with one point for every so many steps."""

    steps: Values
    low: Values
    middle: Values
    high: Values


def read_curves(folder: Location) -> Curves:
    numbers, before = array("d"), None
    named: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(kind: str, step: int, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            named[f"{kind}: {name}"].extend([step, math.nan if value is None else value])

    try:
        for step in read_steps(folder, may_be_torn=True):
            numbers.extend([step.step, *(math.nan if one is None else one for one in quantities(step, before))])
            add("Training", step.step, step.metrics or {})
            before = step
        for evaluation in read_evaluations(folder):
            add("Evaluation", evaluation.step, evaluation.metrics)
    except OverflowError:
        raise UsageError(f"{folder}: its step log has a number that is too large") from None
    if before is None:
        raise UsageError(f"{folder}: no step has finished, so there is nothing to draw")
    steps, *columns = np.frombuffer(numbers).reshape(-1, 1 + len(Quantities._fields)).T
    pairs = {title: (np.frombuffer(both)[::2], np.frombuffer(both)[1::2]) for title, both in named.items()}
    return Curves(steps, dict(zip(Quantities._fields, columns, strict=True)), pairs)


def thinned(steps: Values, values: Values, width: int) -> Thinned:
    """Each `width` steps become their median and their extremes, so that no spike is lost."""

    def rows(numbers: Values) -> Values:
        return np.pad(numbers, (0, -len(numbers) % width), constant_values=np.nan).reshape(-1, width)

    table, middle = rows(values), np.full(math.ceil(len(values) / width), np.nan)
    known = ~np.isnan(table).all(axis=1)
    middle[known] = np.nanmedian(table[known], axis=1)
    return Thinned(
        np.nanmean(rows(steps), axis=1), np.fmin.reduce(table, axis=1), middle, np.fmax.reduce(table, axis=1)
    )
