"""An optimizer's settings as text, so that a checkpoint can record those that its script began with."""

from collections.abc import Iterable, Mapping
from typing import Any

Settings = list[dict[str, str]]  # for each parameter group


def settings_of(groups: Iterable[Mapping[str, Any]]) -> Settings:
    return [
        {key: _text(value) for key, value in group.items() if key not in ("params", "param_names")} for group in groups
    ]


def differing(one: Settings, other: Settings) -> set[tuple[int, str]]:
    """Each as its group's number and its key. One that only a release of torch has is no difference."""
    pairs = enumerate(zip(one, other, strict=False))
    return {(number, key) for number, (a, b) in pairs for key in a.keys() & b.keys() if a[key] != b[key]}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))})"
    return repr(value.tolist() if hasattr(value, "tolist") else value)
