"""Which micro-batches this worker makes in each step."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from steadystep.contract.balance import Balancer, Speeds
from steadystep.contract.batch import BatchPlan, cut_share, plan_batch
from steadystep.contract.timeline import Timeline
from steadystep.training.base import torch_private
from steadystep.training.base.errors import Refusal
from steadystep.training.comm.group import Group
from steadystep.training.data.fetching import FetchRequest
from steadystep.training.elastic.context import LoopContext

_FEWEST_TO_SPLIT = 4  # a micro-batch of one sample would break BatchNorm
_NOISE_INTERVAL, _ADAPTIVE_NOISE_INTERVAL = 32, 8  # steps between two that measure the noise
_cached_plan = functools.lru_cache(maxsize=8)(plan_batch)  # a plan takes time for each worker, and seldom changes


@dataclass(frozen=True)
class Assignment:
    """What fixes a worker's micro-batches in any step. What was prefetched for one serves any that is equal."""

    rank: int
    world_size: int
    batch: int
    job_limit: int | None
    own_limit: int | None  # this worker's, in place of the job's
    fixed_cuts: bool
    speeds: Speeds = None
    splits_every: int | None = None  # so many steps, a step of one micro-batch is made in two
    in_lockstep: bool = False  # every worker makes as many passes as the busiest, as FSDP2 needs

    def plan(self, samples: int) -> BatchPlan:
        return _cached_plan(samples, self.world_size, self.job_limit, fixed_cuts=self.fixed_cuts, speeds=self.speeds)

    def usual_micro_batches(self, plan: BatchPlan) -> list[range]:
        micro_batches = plan.micro_batches(self.rank)
        if micro_batches and self.own_limit:
            return cut_share(range(micro_batches[0].start, micro_batches[-1].stop), self.own_limit)
        return micro_batches

    def micro_batches(self, step: int, plan: BatchPlan) -> list[range]:
        micro_batches = self.usual_micro_batches(plan)
        if self.splits_every and step % self.splits_every == 0 and self.world_size == len(micro_batches) == 1:
            size = len(micro_batches[0])
            return cut_share(micro_batches[0], -(-size // 2)) if size >= _FEWEST_TO_SPLIT else micro_batches
        return micro_batches

    def fillers(self, plan: BatchPlan) -> list[range]:
        """Passes that weigh nothing."""
        missing = plan.accumulation_steps - len(plan.ranks[self.rank]) if self.in_lockstep else 0
        return plan.micro_batches(0)[:1] * missing if missing else []

    def requests(self, timeline: Timeline, first_step: int) -> Iterator[FetchRequest]:
        for step in range(first_step, timeline.base_steps + 1):
            plan = self.plan((span := timeline.span(step)).size)
            for offsets in self.micro_batches(step, plan) + self.fillers(plan) or [range(0)]:
                yield FetchRequest.within(span, offsets)


class MicroBatchPlanner:
    """Keeps what an assignment depends on: the limits on a micro-batch, and the workers' speeds."""

    def __init__(self, context: LoopContext, *, measures_noise: bool = True) -> None:
        self._measures_noise = measures_noise
        self._job, self._experiment, self._timeline = context.options.job, context.options.experiment, context.timeline
        self.job_limit = self._experiment.max_micro_batch_size
        self._in_lockstep = context.options.sharding == "Full"
        self._device_limit = None if self._experiment.bitwise else self._job.device_micro_batch_size
        self._memory_limit: int | None = None  # found by running out of it
        self._group: Group | None = None
        self._balancer = Balancer(1)
        self.noise_interval = _ADAPTIVE_NOISE_INTERVAL if context.tuner else _NOISE_INTERVAL
        layers = context.model.modules()
        self.has_batch_norm = any(isinstance(one, torch_private.BatchNorm) and one.training for one in layers)

    @property
    def micro_batch_limit(self) -> int | None:
        return min(filter(None, (self.job_limit, self._memory_limit)), default=None)

    def even_assignment(self, world_size: int) -> Assignment:
        """That of the first worker."""
        bitwise, limits = self._experiment.bitwise, (self._device_limit or self.job_limit, self._memory_limit)
        # A split would change the bits, or what BatchNorm computes. An adaptive run has to know the noise.
        may_split = not bitwise and (self._experiment.adaptive is not None or not self.has_batch_norm)
        return Assignment(
            rank=0,
            world_size=world_size,
            batch=self._timeline.batch,
            job_limit=self.job_limit,
            own_limit=min(filter(None, limits)) if self._device_limit or self._memory_limit else None,
            fixed_cuts=bitwise,
            splits_every=self.noise_interval if may_split and self._measures_noise else None,
            in_lockstep=self._in_lockstep,
        )

    def assignment_in(self, group: Group) -> Assignment:
        if group is not self._group:  # each starts afresh, so that all of its members know the same timings
            self._group, self._balancer = group, Balancer(group.size)
        return replace(self.even_assignment(group.size), rank=group.rank, speeds=self._balancer.speeds)

    def observe(self, assignment: Assignment, plan: BatchPlan, seconds: Sequence[float]) -> None:
        if self._job.balance and not self._in_lockstep:
            self._balancer.observe(
                plan.shares, seconds, lambda speeds: replace(assignment, speeds=speeds).plan(assignment.batch)
            )

    def halve(self, step: int, size: int) -> str:
        """After a micro-batch of this size has run out of memory. Returns what to tell the user."""
        problem = f"Out of memory in step {step}, with a micro-batch of {size}"
        if self._experiment.bitwise:
            raise Refusal(f"{problem}. Bitwise cannot cut a step differently: start again with a lower maxMicroSize.")
        if self._in_lockstep:
            raise Refusal(f"{problem}. Under sharding Full a worker cannot redo it alone: lower maxMicroSize.")
        if size == 1:
            raise Refusal(f"{problem}: the model does not fit on this device.")
        self._memory_limit = -(-size // 2)
        return f"{problem}. This worker redoes it with {self._memory_limit} at most."
