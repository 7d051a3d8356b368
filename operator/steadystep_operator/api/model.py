"""The bases of the API's models, and the API server's timestamps."""

from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


class ClosedModel(BaseModel):
    """Has exactly the fields that it declares, and is as strict about their types as the API server is."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", alias_generator=to_camel, serialize_by_alias=True, allow_inf_nan=False
    )


class OpenModel(ClosedModel):
    """A Kubernetes type of which only some fields matter here. The others are kept as they are."""

    model_config = ConfigDict(extra="allow")


class StatusRecord:
    """The base of a status and its `internal`. They are dataclasses, since mypy checks a `replace` of those."""

    __pydantic_config__ = ConfigDict(alias_generator=to_camel, validate_by_name=True, allow_inf_nan=False)

    @classmethod
    def read(cls, written: Json) -> Self:
        return TypeAdapter(cls).validate_python(written)

    def saved(self) -> Json:
        return dict(TypeAdapter(type(self)).dump_python(self, mode="json", by_alias=True, exclude_none=True))


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def unix_time(stamp: str | None) -> float | None:
    return datetime.fromisoformat(stamp).timestamp() if stamp else None
