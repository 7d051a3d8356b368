"""The formats of steps.jsonl and evaluations.jsonl."""

import math
from typing import Literal

from steadystep.contract.model import JsonModel

STEP_LOG = "steps.jsonl"
EVALUATIONS = "evaluations.jsonl"

SkipReason = Literal["overflow", "no-targets", "non-finite", "requested"]


class StepRecord(JsonModel):
    version: Literal[1] = 1
    step: int
    epoch: int
    lr: float
    loss: float | None  # null when it is not a finite number
    samples: int
    data_digest: str
    world_size: int
    time: float
    skipped: SkipReason | None = None  # why the weights were not updated; absent if they were
    grad_norm: float | None = None  # before clipping
    metrics: dict[str, float | None] | None = None  # those that came with the loss
    sources: tuple[int, ...] | None = None  # the samples that each of a mixture's gave
    # From these a stream's order can be worked out again:
    shard_ends: tuple[tuple[int, int, int, int], ...] | None = None  # a source, its epoch, a shard, and its length
    position: str | None = None  # now and then, as JSON
    # Only under an adaptive batch:
    progress: float | None = None  # after this step, in steps at the base batch
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    accumulation_steps: int | None = None
    noise_scale: float | None = None
    lr_factor: float | None = None  # what the schedule's rate was multiplied by, to give `lr`

    def to_line(self) -> str:
        return self.model_dump_json(exclude={name for name, value in self if value is None} - {"loss"}) + "\n"


class EvaluationRecord(JsonModel):
    version: Literal[1] = 1
    step: int  # after which it was made
    metrics: dict[str, float | None]


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
