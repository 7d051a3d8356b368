"""What the allocator is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Resources = Mapping[str, int]  # by resource name, in thousandths


@dataclass(frozen=True)
class Taint:
    key: str
    value: str = ""
    effect: str = "NoSchedule"


@dataclass(frozen=True)
class Toleration:
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


@dataclass(frozen=True)
class Requirement:
    """One expression of a node selector term."""

    key: str
    operator: str
    values: tuple[str, ...] = ()
    on_name: bool = False  # it is about the node's name, not a label


@dataclass(frozen=True)
class Constraints:
    """Where a job's pods may go."""

    required: tuple[Requirement, ...] = ()  # all must hold
    terms: tuple[tuple[Requirement, ...], ...] | None = None  # one must hold as a whole
    tolerations: tuple[Toleration, ...] = ()
    avoided: frozenset[str] = frozenset()  # nodes that have lately failed this job


@dataclass(frozen=True)
class Node:
    name: str
    free: Resources  # what no pod holds
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    ready: bool = True
    cordoned: bool = False


@dataclass(frozen=True)
class Request:
    """One job's wishes, in replicas."""

    key: str
    wanted: int
    minimum: int
    needs: Resources  # of one replica
    constraints: Constraints = Constraints()
    held: tuple[str, ...] = ()  # the node of each replica that it has
    releasing: tuple[str, ...] = ()  # the node of each of its pods that is on its way out
    pausable: bool = True  # False: its state would go with its pods, so it keeps them even below the minimum
    created: float = 0


@dataclass(frozen=True)
class Grant:
    size: int
    additions: tuple[str, ...] = ()  # the node for each replica to start
    shortfall: str | None = None  # why the size is less than wanted
