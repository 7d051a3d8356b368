"""How long a job's steps take: what it has measured, and the model that is fitted to that."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from pydantic import Field

from steadystep.contract.model import JsonModel

MAX_TIMINGS = 32
_MOST_STEPS_REMEMBERED = 1000  # so that a mean follows a lasting change
_MOST_SECONDS = 1e7


class Placement(NamedTuple):
    workers: int
    nodes: int  # machines, not pods


class Timing(JsonModel):
    """The mean of some steps at one placement and micro-batch, as the slowest worker made them."""

    workers: int = Field(ge=1, le=2**20)
    nodes: int = Field(ge=1, le=2**20)
    micro_batch_size: int = Field(ge=1, le=2**24)
    pass_seconds: float = Field(ge=1e-9, le=_MOST_SECONDS)  # one forward and backward pass, with no exchange
    sync_seconds: float = Field(ge=0, le=_MOST_SECONDS)  # what a step takes beyond its micro-batches
    steps: int = Field(default=1, ge=1, le=10**12)

    @property
    def placement(self) -> Placement:
        return Placement(self.workers, self.nodes)


class Timings(JsonModel):
    """One timing for each placement and micro-batch, the most recently measured last."""

    entries: tuple[Timing, ...] = Field(default=(), max_length=MAX_TIMINGS)

    def merged(self, newer: Iterable[Timing]) -> Self:
        known = {(one.placement, one.micro_batch_size): one for one in self.entries}
        for one in newer:
            key = one.placement, one.micro_batch_size
            known[key] = _mean(known.pop(key), one) if key in known else one
        while len(known) > MAX_TIMINGS:
            # A placement that was seen once says more than one more micro-batch of a well-known one.
            counts = Counter(placement for placement, _ in known)
            del known[max(known, key=lambda key: counts[key[0]])]
        return type(self)(entries=tuple(known.values()))


def _mean(old: Timing, new: Timing) -> Timing:
    steps = min(old.steps, _MOST_STEPS_REMEMBERED) + new.steps
    share = new.steps / steps
    return Timing(
        workers=new.workers,
        nodes=new.nodes,
        micro_batch_size=new.micro_batch_size,
        pass_seconds=old.pass_seconds + share * (new.pass_seconds - old.pass_seconds),
        sync_seconds=old.sync_seconds + share * (new.sync_seconds - old.sync_seconds),
        steps=min(steps, _MOST_STEPS_REMEMBERED),
    )


class ExchangeTime(JsonModel):
    """The time to exchange gradients over one kind of link, were nothing else going on."""

    seconds: float = Field(default=0, ge=0, le=1e12, description="Between two workers.")
    seconds_per_worker: float = Field(default=0, ge=0, le=1e12, description="For each further one.")


class StepTimeModel(JsonModel):
    """The model of Pollux (Qiao et al., OSDI 2021)."""

    version: Literal[1] = Field(default=1, description="Of this format.")
    pass_seconds: float = Field(ge=0, le=1e12, description="Of a pass, whatever its size.")
    sample_seconds: float = Field(ge=1e-24, le=1e12, description="For each sample in it.")
    within_node: ExchangeTime = Field(default=ExchangeTime(), description="The gradients' exchange on one node.")
    across_nodes: ExchangeTime = Field(default=ExchangeTime(), description="The gradients' exchange on several.")
    overlap: float = Field(
        default=1, ge=1, le=10, description="1: the exchange follows the last pass. 10: it is nearly hidden in it."
    )

    def compute_seconds(self, micro_batch_size: float) -> float:
        return self.pass_seconds + self.sample_seconds * micro_batch_size

    def network_seconds(self, placement: Placement) -> float:
        link = self.across_nodes if placement.nodes > 1 else self.within_node
        return link.seconds + link.seconds_per_worker * (placement.workers - 2) if placement.workers > 1 else 0.0

    def step_seconds(self, placement: Placement, micro_batch_size: int, accumulation_steps: int = 1) -> float:
        compute = self.compute_seconds(micro_batch_size)
        return overlapped(compute, self.network_seconds(placement), self.overlap, accumulation_steps)


def overlapped(compute: float, network: float, overlap: float, accumulation_steps: int = 1) -> float:
    """The seconds of a step, of which only the last micro-batch runs beside the exchange."""
    last: float = (compute**overlap + network**overlap) ** (1 / overlap)
    return (accumulation_steps - 1) * compute + last
