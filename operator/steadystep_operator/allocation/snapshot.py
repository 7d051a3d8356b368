"""What the allocator is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Resources = Mapping[str, int]  # by resource name, in thousandths

MAX_TOPOLOGY_KEYS = 4  # above the host
HOST_PORT = "host port "  # begins the name of a resource that every node has one of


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


Terms = tuple[tuple[Requirement, ...], ...]  # one must hold as a whole


@dataclass(frozen=True)
class Constraints:
    """Where a job's pods may go, as far as that can be told from a node alone. The scheduler knows more."""

    required: tuple[Requirement, ...] = ()  # all must hold
    terms: Terms | None = None
    volumes: tuple[Terms, ...] = ()  # where each can be mounted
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
    time_sliced: bool = False  # two of its GPUs may be one card, which two workers of one job cannot share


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
    gpu_resource: str | None = None  # which of its needs are its GPUs, if not the installation's
    caps: Mapping[str, int] = field(default_factory=dict)  # by node: the scheduler has refused more replicas there
    shares: bool = True  # False: another queue decides its size, so it neither takes from jobs nor gives to them
    last_start: float = 0  # of any job in its namespace
    spares: int = 0  # replicas to start beside those that it holds, if there is free room, since some must move
    wakes_autoscaler: bool = False
    has_choice: bool = False  # the scheduler is to choose among the nodes with room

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
    awaited: tuple[str, ...] = ()  # the node of each replica that awaits leavers' room
    spares: tuple[str, ...] = ()  # the node for each of the request's spares that can start now
    alternatives: tuple[str, ...] = ()  # for a request with a choice: nodes with room that is meant for no other job
    probes: tuple[str, ...] = ()  # not the allocator's: the node of each replica that the scheduler must be asked about
    unused_room: int = 0  # replicas that would fit beyond its size, but do not make up a size that it can run at
    place: int | None = None  # in the queue, from 1, while it waits for its minimum
