"""The format of steps.jsonl."""

from typing import Literal

from steadystep.contract.model import JsonModel

STEP_LOG = "steps.jsonl"

SkipReason = Literal["overflow", "no-targets"]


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

    def to_line(self) -> str:
        return self.model_dump_json(exclude=None if self.skipped else {"skipped"}) + "\n"
