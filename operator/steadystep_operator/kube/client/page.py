"""One page of a list. Most pages of a repeated list hold no news, and are not worth decoding in full."""

import json

from pydantic import BaseModel, Field, ValidationError

from steadystep_operator.api.model import Json


class _Metadata(BaseModel):
    uid: str = ""
    version: int = Field(alias="resourceVersion")
    next_page: str = Field(default="", alias="continue")


class _Item(BaseModel):
    metadata: _Metadata


class _Outline(_Item):
    items: list[_Item]


class Page:
    def __init__(self, data: bytes) -> None:
        try:
            outline = _Outline.model_validate_json(data)
        except ValidationError:  # this parser has a lower limit on nesting, which one job's template could pass
            outline = _Outline.model_validate(json.loads(data))
        self.version = outline.metadata.version
        self.next_page = outline.metadata.next_page
        self.versions = {item.metadata.uid: item.metadata.version for item in outline.items}
        self._data = data

    def objects(self) -> list[Json]:
        items: list[Json] = json.loads(self._data)["items"]
        return items
