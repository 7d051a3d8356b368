"""Something that a job's owner should be told."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    reason: str  # one CamelCase word
    message: str


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False
