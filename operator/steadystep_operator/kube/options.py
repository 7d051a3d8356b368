"""How one installation of the operator is set up."""

from dataclasses import dataclass, field

from pydantic import PositiveFloat, PositiveInt

from steadystep.contract.timeouts import Timeouts
from steadystep_operator.allocation.snapshot import AllocatorConfig


class OperatorTimeouts(Timeouts):
    """The protocol's, and the operator's own. They come in one variable, and each reader takes what it knows."""

    progress: PositiveFloat = 2.0  # between status writes that only tell of progress
    status_heartbeat: PositiveFloat = 60.0  # between status writes that only show that the operator is there
    recheck: PositiveFloat = 2.0  # between looks at what no watch tells of, such as a claim
    reconnect: PositiveFloat = 3.0  # before a list or a watch is tried again
    renewal: PositiveFloat = 2.0  # between renewals of the Lease. A standby looks twice as often
    lease: PositiveInt = 15  # a standby waits this long for a renewal


@dataclass(frozen=True)
class LeaseName:
    namespace: str
    name: str


@dataclass(frozen=True)
class OperatorPods:
    """How a NetworkPolicy tells the operator's pods from others."""

    namespace: str
    label: str
    value: str


@dataclass(frozen=True)
class OperatorOptions:
    trainer_image: str | None = None
    trainer_image_pull_policy: str | None = None
    gpu_resource: str = AllocatorConfig.gpu_resource
    device_class: str | None = None  # of the GPUs of jobs that choose none, in place of gpu_resource
    allow_cpu_fallback: bool = False
    topology_keys: tuple[str, ...] = AllocatorConfig.topology_keys
    namespaces: tuple[str, ...] = ()  # none: all
    lease: LeaseName | None = None  # None: this is the only replica
    network_policy_peer: OperatorPods | None = None  # None: jobs get no NetworkPolicy
    relist_seconds: int = 60
    metrics_host: str = "127.0.0.1"
    metrics_port: int = 8080
    timeouts: OperatorTimeouts = field(default_factory=OperatorTimeouts)


class StartupError(Exception):
    """The operator cannot start, for a reason that its administrator can put right."""
