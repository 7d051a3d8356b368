"""How urgent a job is: as urgent as Kubernetes will make its pods."""

from collections.abc import Collection
from dataclasses import dataclass

from steadystep_operator.api.model import Json


@dataclass(frozen=True)
class PriorityClass:
    name: str = ""
    value: int = 0
    preempts: bool = True
    is_default: bool = False


def read_priority_class(body: Json) -> PriorityClass:
    return PriorityClass(
        name=body["metadata"]["name"],
        value=body.get("value", 0),
        preempts=body.get("preemptionPolicy") != "Never",
        is_default=body.get("globalDefault", False),
    )


def priority_class(name: object, classes: Collection[PriorityClass]) -> PriorityClass | None:
    """None if the class that is named does not exist."""
    if name:
        return next((one for one in classes if one.name == name), None)
    return min((one for one in classes if one.is_default), key=lambda one: one.value, default=PriorityClass())
