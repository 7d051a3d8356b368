"""The cluster that is simulated, and how it is run."""

from dataclasses import dataclass
from enum import StrEnum


class PolicyName(StrEnum):
    GOODPUT = "goodput"
    FAIR = "fair"
    TIRESIAS = "tiresias"


@dataclass(frozen=True)
class Scenario:
    nodes: int = 16
    gpus_per_node: int = 4
    interval: float = 60  # between allocations; 0 allocates whenever something happens
    resize_seconds: float = 30
    start_seconds: float = 30  # of a new worker
    fixed_batch: bool = False
    policy: PolicyName = PolicyName.GOODPUT

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def joining_seconds(self) -> float:
        """How long a new worker gets ready beside the running job. A pause as long as its start is a restart."""
        return self.start_seconds if self.start_seconds > self.resize_seconds else 0
