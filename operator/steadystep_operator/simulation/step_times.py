"""An application's true step times, between the points that were measured."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from steadystep_operator.simulation.tables import Row, read_table

Seconds = NDArray[np.float64]  # of a micro-batch, and of the wait that ends a step
_Curve = dict[int, list[Seconds]]  # by micro-batch

_LONGEST_STEP = 999


class StepTimes:
    def __init__(self, folder: Path) -> None:
        columns = ("local_bsz", "step_time", "sync_time")
        self._listed: dict[tuple[int, ...], _Curve] = defaultdict(dict)
        self._by_shape: dict[int, dict[int, _Curve]] = defaultdict(lambda: defaultdict(dict))  # by nodes, then GPUs
        for row in read_table(folder / "placements.csv", ("placement", *columns)):
            if not re.fullmatch(r"[1-9]+", digits := row.text("placement").removesuffix(".0")):
                raise row.mistake("placement", f"{digits!r} is not a digit from 1 to 9 for each node, such as 44")
            gpus = _smallest_rotation([int(digit) for digit in digits])
            _add(row, self._listed[gpus], self._by_shape[len(gpus)][sum(gpus)])
        if (larger := folder / "scalability.csv").exists():
            for row in read_table(larger, ("num_nodes", "num_replicas", *columns)):
                _add(row, self._by_shape[row.count("num_nodes")][row.count("num_replicas")])
        micros = {micro for curve in self._listed.values() for micro in curve}
        self.smallest_micro, self.largest_micro = min(micros), max(micros)
        self.most_gpus = max(max(curves) for curves in self._by_shape.values())

    def at(self, gpus_by_node: Sequence[int], micro: int) -> tuple[float, float]:
        """The seconds of one micro-batch, and those that a step takes beyond its micro-batches."""
        if curve := self._listed.get(_smallest_rotation(gpus_by_node)):
            seconds = _on_curve(curve, micro)
        else:
            each = sum(gpus_by_node) / len(gpus_by_node)
            seconds = _between(self._by_shape, len(gpus_by_node), lambda nodes: self._on_nodes(nodes, each, micro))
        return float(seconds[0]), float(seconds[1])

    def _on_nodes(self, nodes: int, gpus_each: float, micro: int) -> Seconds:
        curves = self._by_shape[nodes]
        return _between(curves, nodes * gpus_each, lambda gpus: _on_curve(curves[gpus], micro))


def _add(row: Row, *curves: _Curve) -> None:
    step, sync = row.number("step_time", 1e-6, _LONGEST_STEP), row.number("sync_time", 0, _LONGEST_STEP)
    if sync > step - 1e-8:
        raise row.mistake("sync_time", f"{sync:g} is part of step_time, so it must be less than {step:g}")
    for curve in curves:
        curve.setdefault(row.count("local_bsz"), []).append(np.array([step - sync, sync]))


def _on_curve(curve: _Curve, micro: int) -> Seconds:
    """Past the largest micro-batch that was measured, the time grows in proportion."""
    seconds = _between(curve, micro, lambda known: sum(curve[known], np.zeros(2)) / len(curve[known]))
    return np.array([seconds[0] * max(1, micro / max(curve)), seconds[1]])


def _between(known: Mapping[int, object], point: float, at: Callable[[int], Seconds]) -> Seconds:
    """Linear between the two known points around this one, and level outside them."""
    points = sorted(known)
    index = bisect_left(points, point)
    low, high = points[max(index - 1, 0)], points[min(index, len(points) - 1)]
    if high in (low, point):
        return at(high)
    share = (point - low) / (high - low)
    return at(low) * (1 - share) + at(high) * share


def _smallest_rotation(gpus: Sequence[int]) -> tuple[int, ...]:
    return min((*gpus[start:], *gpus[:start]) for start in range(len(gpus)))
