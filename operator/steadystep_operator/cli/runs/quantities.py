"""What is charted of a step, in a picture and in TensorBoard."""

from typing import NamedTuple

from steadystep.contract.steplog import StepRecord


class Quantities(NamedTuple):
    loss: float | None
    learning_rate: float
    workers: int
    samples_per_second: float | None
    global_batch_size: int | None  # these two only under an adaptive batch
    noise_scale: float | None


def quantities(step: StepRecord, before: StepRecord | None) -> Quantities:
    # Two main workers may have two clocks, so time can seem to run backwards.
    seconds = step.time - before.time if before and before.step == step.step - 1 else 0
    speed = step.samples / seconds if seconds > 0 else None
    return Quantities(step.loss, step.lr, step.world_size, speed, step.global_batch_size, step.noise_scale)
