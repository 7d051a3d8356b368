"""What the allocator is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Resources = Mapping[str, int]  # by resource name, in thousandths

MAX_TOPOLOGY_KEYS = 4  # above the host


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
    faulty: frozenset[str] = frozenset()  # it leaves these, unless its minimum fits nowhere else


@dataclass(frozen=True)
class Node:
    name: str
    free: Resources  # what no pod holds
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    ready: bool = True
    cordoned: bool = False
    capacity: Resources = field(default_factory=dict)  # what would be free without any pod
    steady: bool = True  # False for one that has lately flickered: it is used only to reach a minimum


class QuotaLimit(NamedTuple):
    """One line of a ResourceQuota."""

    namespace: str
    quota: str
    resource: str


class Speeds(NamedTuple):
    """Steps' worth of progress in a second, with 1, 2, ... replicas. Past the end of `apart`, the last holds."""

    together: tuple[float, ...]  # all on one node
    apart: tuple[float, ...]


@dataclass(frozen=True)
class Forecast:
    """What the goodput policy knows of a job."""

    speeds: Speeds
    steps_left: float  # at the base batch
    resize_seconds: float  # for which a resize stops it
    start_seconds: float = 0  # that a new replica takes to get ready, while the others train on


@dataclass(frozen=True)
class Request:
    """One job's wishes, in replicas."""

    key: str
    wanted: int
    minimum: int
    needs: Resources  # of one replica
    constraints: Constraints = Constraints()
    held: tuple[str, ...] = ()  # the node of each replica that it has, oldest first
    releasing: tuple[str, ...] = ()  # the node of each of its pods that is on its way out
    pausable: bool = True  # False: its state would go with its pods, so it keeps them even below the minimum
    created: float = 0
    namespace: str = "default"
    priority: int = 0
    preempts: bool = True  # whether it may take from less urgent jobs
    within: str | None = None  # a topology key, or HOST: all replicas must have the same value
    charges: Mapping[QuotaLimit, int] = field(default_factory=dict)  # of one replica, in thousandths
    starving: bool = False  # it has waited long for its minimum, so nodes are set aside for it
    movable: bool = False  # it has been left alone for long enough to be moved
    sizes: frozenset[int] | None = None  # the only numbers of replicas that it can run with; None is any
    forecast: Forecast | None = None  # None until it has reported how fast it goes
    suspect: frozenset[str] = frozenset()  # nodes that get a new replica only if no other has room
    arrival: int = 0  # orders those created at one time: Kubernetes keeps whole seconds only

    @property
    def precedence(self) -> tuple[int, float, int, str]:
        """The lowest is served first."""
        return -self.priority, self.created, self.arrival, self.key


HOST = "kubernetes.io/hostname"


@dataclass(frozen=True)
class AllocatorConfig:
    """What one installation decides for all its jobs."""

    gpu_resource: str = "nvidia.com/gpu"  # what fairness is measured in
    topology_keys: tuple[str, ...] = ("topology.kubernetes.io/zone",)  # widest first; the host always follows


@dataclass(frozen=True)
class Grant:
    """The answer to a request."""

    size: int
    additions: tuple[str, ...] = ()  # the node for each replica to start now; the rest of `size` awaits leavers' room
    shortfall: str | None = None  # why the size is less than wanted
    releases: tuple[str, ...] = ()  # the node of each held replica to give up; on one node, the newest go
    cause: Literal["preemption", "move"] | None = None  # of the releases, unless the job itself wants fewer
