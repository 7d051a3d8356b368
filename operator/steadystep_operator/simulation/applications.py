"""One folder of profiles: how an application trains, as the simulation knows it and no scheduler does."""

import re
from pathlib import Path

import numpy as np

from steadystep.contract.goodput.batch_size import BatchLimits
from steadystep_operator.simulation.step_times import StepTimes
from steadystep_operator.simulation.tables import Row, TableError, read_table

# The Pollux paper's rules for two of its applications, which its profiles do not record. A limits.csv replaces them.
_PUBLISHED_LIMITS = {"yolov3": {"max_local_bsz": 8}, "ncf": {"max_replicas": 1, "batch_size": 32768}}
_LIMITS = ("max_local_bsz", "max_replicas", "batch_size")
_MOST_NOISE = 1e15


class Application:
    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self.step_times = times = StepTimes(folder)
        runs = _validation_runs(folder)
        self._batches = sorted(runs)
        epochs = list(zip(*(runs[batch] for batch in self._batches), strict=False))
        self.epoch_ends = [min(row.number("progress", 1e-9, 1e12) for row in rows) for rows in epochs]
        for before, end, rows in zip(self.epoch_ends, self.epoch_ends[1:], epochs[1:], strict=False):
            if end <= before:
                lowest = min(rows, key=lambda row: row.number("progress"))
                raise lowest.mistake("progress", f"{end:g} is no more than {before:g}, where the epoch before ends")
        self._squares = [[row.number("grad_sqr") for row in rows] for rows in epochs]
        self._variances = [[row.number("grad_var") for row in rows] for rows in epochs]

        limits = _limits(folder)
        largest_micro = limits.get("max_local_bsz", times.largest_micro)
        self.limits = BatchLimits(min(runs), max(runs), largest_micro, min(times.smallest_micro, largest_micro))
        self.most_gpus = limits.get("max_replicas", times.most_gpus)
        self.only_batch = limits.get("batch_size")

    def noise_scale(self, epoch: int, batch: int) -> float:
        """In samples. The files give the variance of a base batch's gradient."""
        square = float(np.interp(batch, self._batches, self._squares[epoch]))
        variance = float(np.interp(batch, self._batches, self._variances[epoch]))
        return min(self.limits.base * variance / square, _MOST_NOISE) if square else _MOST_NOISE


def _validation_runs(folder: Path) -> dict[int, list[Row]]:
    runs = {
        int(match[1]): read_table(path, ("progress", "grad_sqr", "grad_var"))
        for path in sorted(folder.iterdir())
        if (match := re.fullmatch(r"validation-([1-9][0-9]{0,6})\.csv", path.name))
    }
    if not runs:
        raise TableError(f"{folder}: it has no validation-B.csv, where B is a batch size")
    shortest, longest = (pick(runs.values(), key=len) for pick in (min, max))
    if len(shortest) < len(longest):
        raise TableError(f"{shortest[0].path}: it has {len(shortest)} epochs, and {longest[0].path} has {len(longest)}")
    return runs


def _limits(folder: Path) -> dict[str, int]:
    if not (path := folder / "limits.csv").exists():
        return _PUBLISHED_LIMITS.get(folder.name, {})
    row, *others = read_table(path, _LIMITS)
    if others:
        raise TableError(f"{path}, row {others[0].line}: there may be only one row below the header")
    return {column: row.count(column) for column in _LIMITS if row.cells.get(column)}
