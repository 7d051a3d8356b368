"""Turns a job's step-time model into the speed that it would have at each size."""

from collections.abc import Callable

from steadystep.contract.goodput.batch_size import BatchLimits, choose_batch, goodput
from steadystep.contract.goodput.steptime import Placement, StepTimeModel
from steadystep_operator.allocation.snapshot import Speeds


def speed(model: StepTimeModel, placement: Placement, limits: BatchLimits, noise_scale: float = 0) -> float:
    """Steps' worth of progress in a second, at the batch that the job would choose there."""
    return goodput(model, placement, choose_batch(model, placement, limits, noise_scale), noise_scale, limits.base)


def speeds(
    model: StepTimeModel,
    limits: BatchLimits,
    noise_scale: float = 0,
    *,
    most_replicas: int,
    workers_per_replica: int = 1,
    most_on_a_node: int,
) -> Speeds:
    """`most_on_a_node` is in replicas. The noise scale makes no difference to a fixed batch."""

    def at(replicas: int, nodes: int) -> float:
        return speed(model, Placement(replicas * workers_per_replica, min(nodes, replicas)), limits, noise_scale)

    return Speeds(
        together=_curve(lambda replicas: at(replicas, 1), min(most_replicas, most_on_a_node)),
        apart=_curve(lambda replicas: at(replicas, 2), most_replicas),
    )


def _curve(at: Callable[[int], float], most: int) -> tuple[float, ...]:
    """Worked out at four sizes to each doubling, and straight in between."""
    curve = [at(1)]
    while (size := len(curve)) < most:
        stride = min(1 << max(0, size.bit_length() - 3), most - size)
        end = at(size + stride)
        curve += [curve[-1] + (end - curve[-1]) * step / stride for step in range(1, stride)]
        curve.append(end)
    return tuple(curve)
