"""What a larger batch is worth, and which batch makes the most progress in a second.

Progress is counted in steps at the base batch, the one that the learning rate and the schedule were set for. The noise
scale is in samples: the trace of the covariance of one sample's gradient, over the squared norm of the true gradient.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from steadystep.contract.goodput.steptime import Placement, StepTimeModel, overlapped
from steadystep.contract.settings import Experiment, ScalingRule

_WORTH_A_CHANGE = 1.05


@dataclass(frozen=True)
class BatchLimits:
    base: int
    largest: int  # equal to `base` for a fixed batch
    largest_micro: int | None = None
    smallest_micro: int = 1  # the batch is raised to give each worker this many, as far as `largest` allows


def batch_limits(experiment: Experiment, samples: int | None) -> BatchLimits:
    """No step is larger than an epoch, where its length is known."""
    base = experiment.global_batch_size
    largest = experiment.adaptive.max_global_batch_size if experiment.adaptive else base
    return BatchLimits(min(base, samples or base), min(largest, samples or largest), experiment.max_micro_batch_size)


class BatchShape(NamedTuple):
    global_size: int
    micro_size: int  # the largest of any worker
    accumulation_steps: int


def efficiency(noise_scale: float, base: int, batch: int) -> float:
    """The progress that a sample makes in this batch, against one in the base batch."""
    return (noise_scale + base) / (noise_scale + batch)


def gain(noise_scale: float, base: int, batch: int) -> float:
    """The progress of one step."""
    return efficiency(noise_scale, base, batch) * batch / base


def learning_rate_factor(rule: ScalingRule, noise_scale: float, base: int, batch: int) -> float:
    scale = gain(noise_scale, base, batch) if rule in ("AdaScale", "AdamScale") else batch / base
    return scale if rule in ("AdaScale", "Linear") else math.sqrt(scale)


def split_batch(global_size: int, workers: int, largest_micro: int | None) -> BatchShape:
    """The shape of `plan_batch`'s even shares, without making the plan."""
    share = -(-global_size // workers)
    accumulation_steps = -(-share // (largest_micro or share))
    return BatchShape(global_size, -(-share // accumulation_steps), accumulation_steps)


def goodput(model: StepTimeModel, placement: Placement, batch: BatchShape, noise_scale: float, base: int) -> float:
    """Progress in a second."""
    seconds = model.step_seconds(placement, batch.micro_size, batch.accumulation_steps)
    return gain(noise_scale, base, batch.global_size) / seconds


def choose_batch(
    model: StepTimeModel, placement: Placement, limits: BatchLimits, noise_scale: float, current: int | None = None
) -> BatchShape:
    """The batch of highest goodput. The `current` global size stays unless another is clearly better."""
    least = min(max(limits.base, limits.smallest_micro * placement.workers), limits.largest)

    def worth(batch: BatchShape) -> float:
        return goodput(model, placement, batch, noise_scale, limits.base)

    sizes = {least} if least == limits.largest else _candidates(model, placement, limits, noise_scale, least)
    best = max((split_batch(size, placement.workers, limits.largest_micro) for size in sorted(sizes)), key=worth)
    if current is None or not least <= current <= limits.largest:
        return best
    kept = split_batch(current, placement.workers, limits.largest_micro)
    return best if worth(best) > worth(kept) * _WORTH_A_CHANGE else kept


def _candidates(
    model: StepTimeModel, placement: Placement, limits: BatchLimits, noise_scale: float, least: int
) -> set[int]:
    """For the few numbers of micro-batches that can be best, the best global size."""
    workers, network, overlap = placement.workers, model.network_seconds(placement), model.overlap
    full = min(limits.largest_micro or limits.largest, -(-limits.largest // workers))
    fewest, most = (-(-size // (workers * full)) for size in (least, limits.largest))
    # With n full micro-batches, the cost of progress is (noise / batch + 1) * (n * compute + wait), and least at:
    compute = model.compute_seconds(full)
    wait = max(0.0, overlapped(compute, network, overlap) - compute)
    ideal = int(min(math.sqrt(noise_scale * wait / (workers * full * compute)), most))

    def best_size(accumulation_steps: int) -> int:
        def size(micro: int) -> int:
            return min(max(micro * accumulation_steps * workers, least), limits.largest)

        def worth(micro: int) -> float:
            seconds = overlapped(model.compute_seconds(micro), network, overlap, accumulation_steps)
            return gain(noise_scale, limits.base, size(micro)) / seconds

        low, high = (min(-(-bound // (workers * accumulation_steps)), full) for bound in (least, limits.largest))
        if low == high or worth(high) > worth(high - 1):
            return size(high)
        return size(low + bisect_left(range(low, high), True, key=lambda micro: worth(micro + 1) <= worth(micro)))

    return {best_size(min(max(count, fewest), most)) for count in {min(ideal, most - 1), ideal + 1}}
