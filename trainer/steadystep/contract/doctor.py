"""What the processes that `steadystep doctor` starts tell it: one JSON object a line, among their other output."""

import os
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from steadystep.contract.messages import Name, Port
from steadystep.contract.model import JsonModel

MODULE = "steadystep.workloads.doctor"
# The replicas in each stage of the job: at first, after the grow, once the killed one is replaced, after the shrink.
STAGES = (1, 2, 2, 1)
STEPS_IN_A_STAGE = 5

Check = Literal["torch", "driver", "device", "compiler", "shm", "ports", "storage", "renames", "transport", "training"]
Status = Literal["ok", "warning", "failed", "skipped"]
Facts = dict[str, str | int | float | list[str] | list[int] | None]

_PREFIX = "steadystep doctor: "


class Finding(JsonModel):
    kind: Literal["finding"] = "finding"
    check: Check | Literal["job"]
    status: Status
    message: str
    advice: str | None = None
    facts: Facts = Field(default_factory=dict)
    node: str | None = None


class Address(JsonModel):
    """Where a probe listens for the other."""

    kind: Literal["address"] = "address"
    host: Name
    port: Port


class Scale(JsonModel):
    """The job is ready for its next size."""

    kind: Literal["scale"] = "scale"
    replicas: int = Field(ge=min(STAGES), le=max(STAGES))


Message = Finding | Address | Scale
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def tell(message: Message) -> None:
    os.write(1, f"{_PREFIX}{message.model_dump_json()}\n".encode())  # at once: other processes share this output


def heard_in(line: str) -> Message | None:
    try:
        return _MESSAGE.validate_json(line.partition(_PREFIX)[2])
    except ValidationError:
        return None
