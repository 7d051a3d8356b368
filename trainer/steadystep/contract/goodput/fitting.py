"""Fits the step-time model to a job's timings. What has not been seen is taken to be cheap, so that it gets tried."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from steadystep.contract.goodput.steptime import ExchangeTime, StepTimeModel, Timing, Timings, overlapped

_OVERLAPS = (2.0, 1.5, 3.0, 1.0, 5.0)  # the first stands until another explains the timings better
_UNSEEN_OVERHEAD = 0.1  # the part of a micro-batch that does not grow with its size
_UNSEEN_ACROSS = 0.5  # of a micro-batch: enough that a job prefers one node, too little to keep it from growing
_ENOUGH_SPREAD = 1.2  # micro-batches closer than this say nothing about the slope


class _Point(NamedTuple):
    x: float
    y: float
    weight: float


def fit(timings: Timings) -> StepTimeModel | None:
    """None before the first timing."""
    if not (entries := timings.entries):
        return None
    pass_seconds, sample_seconds = _compute(entries)
    within = [one for one in entries if one.workers > 1 and one.nodes == 1]
    across = [one for one in entries if one.workers > 1 and one.nodes > 1]
    fits = [(overlap, _link(within, overlap), _link(across, overlap)) for overlap in _OVERLAPS]
    overlap, (near, _), (far, _) = min(fits, key=lambda fit: round(fit[1][1] + fit[2][1], 6))
    if not across:
        seconds = near.seconds + _UNSEEN_ACROSS * entries[-1].pass_seconds
        far = ExchangeTime(seconds=seconds, seconds_per_worker=near.seconds_per_worker)
    return StepTimeModel(
        pass_seconds=pass_seconds, sample_seconds=sample_seconds, within_node=near, across_nodes=far, overlap=overlap
    )


def _compute(entries: Sequence[Timing]) -> tuple[float, float]:
    # A lone worker exchanges nothing, so all of its step is computing.
    seconds = [one.pass_seconds + (one.sync_seconds if one.workers == 1 else 0) for one in entries]
    sizes = [one.micro_batch_size for one in entries]
    each = sum(seconds) / sum(sizes)
    if max(sizes) < min(sizes) * _ENOUGH_SPREAD:
        return _UNSEEN_OVERHEAD * sum(seconds) / len(seconds), (1 - _UNSEEN_OVERHEAD) * each
    overhead, slope = _rising_line([_Point(x, y, y**-2) for x, y in zip(sizes, seconds, strict=True)])
    return overhead, max(slope, each * 1e-3)


def _link(entries: Sequence[Timing], overlap: float) -> tuple[ExchangeTime, float]:
    """The link, and the squared relative error that it leaves in the steps."""
    if not entries:
        return ExchangeTime(), 0.0
    points = []
    for one in entries:
        step = one.pass_seconds + one.sync_seconds
        network = (step**overlap - one.pass_seconds**overlap) ** (1 / overlap)
        # An exchange that was hidden says little: it counts by how much the step would show a change in it.
        points.append(_Point(one.workers - 2, network, (max(network / step, 0.01) ** (overlap - 1) / step) ** 2))
    seconds, each = _rising_line(points)
    error = sum(
        math.log(overlapped(one.pass_seconds, seconds + each * x, overlap) / (one.pass_seconds + one.sync_seconds)) ** 2
        for one, (x, _, _) in zip(entries, points, strict=True)
    )
    return ExchangeTime(seconds=seconds, seconds_per_worker=each), error


def _rising_line(points: Sequence[_Point]) -> tuple[float, float]:
    """Weighted least squares, with neither the intercept nor the slope below zero. Level if all x are the same."""
    total = sum(weight for _, _, weight in points)
    mean_x = sum(weight * x for x, _, weight in points) / total
    mean_y = sum(weight * y for _, y, weight in points) / total
    spread = sum(weight * (x - mean_x) ** 2 for x, _, weight in points)
    together = sum(weight * (x - mean_x) * (y - mean_y) for x, y, weight in points)
    if together <= 0 or len({x for x, _, _ in points}) == 1:
        return mean_y, 0.0
    if (intercept := mean_y - together / spread * mean_x) >= 0:
        return intercept, together / spread
    return 0.0, sum(weight * x * y for x, y, weight in points) / sum(weight * x * x for x, _, weight in points)
