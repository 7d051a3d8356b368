"""The TrainingJob resource as a whole."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from steadystep_operator.api.model import ClosedModel, OpenModel
from steadystep_operator.api.names import DNS_SUBDOMAIN, MAX_NAME_LENGTH
from steadystep_operator.api.rules import checked
from steadystep_operator.api.spec import TrainingJobSpec


class Metadata(OpenModel):
    name: str = Field(max_length=MAX_NAME_LENGTH)
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    labels: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_by_prefix(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "name" not in fields and isinstance(fields.get("generateName"), str):
            return {**fields, "name": fields["generateName"][:MAX_NAME_LENGTH].rstrip("-.")}
        return fields

    @field_validator("name")
    @classmethod
    def _is_dns_subdomain(cls, name: str) -> str:
        if not re.fullmatch(DNS_SUBDOMAIN, name):
            raise ValueError(
                "must consist of lower case letters, digits, '-' and '.', with a letter or digit at each end"
            )
        return name


class TrainingJob(ClosedModel):
    api_version: Literal["steadystep.dev/v1alpha1"]
    kind: Literal["TrainingJob"]
    metadata: Metadata
    spec: Annotated[TrainingJobSpec, AfterValidator(checked)]
    status: dict[str, Any] = Field(default_factory=dict, repr=False)  # the operator reads it as a JobStatus
