"""The bases of the API's models. As strict about types as the API server is."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class ClosedModel(BaseModel):
    """Has exactly the fields that it declares."""

    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        alias_generator=to_camel,
        serialize_by_alias=True,
        allow_inf_nan=False,
    )


class OpenModel(ClosedModel):
    """A Kubernetes type of which only some fields matter here. The others are kept as they are."""

    model_config = ConfigDict(extra="allow")
