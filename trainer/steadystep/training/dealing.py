"""Which passes this worker makes in each step."""

from collections.abc import Iterator
from dataclasses import dataclass

from steadystep.contract.balance import Speeds
from steadystep.contract.batch import BatchPlan, cut_share, plan_batch
from steadystep.contract.timeline import Timeline
from steadystep.training.loading import Request

_FEWEST_TO_SPLIT = 4  # a pass of one sample would break BatchNorm


@dataclass(frozen=True)
class Deal:
    """Two that are equal deal every step alike, so what was prefetched for one serves the other."""

    rank: int
    world_size: int
    batch: int
    job_limit: int | None
    own_limit: int | None  # this worker's, in place of the job's
    fixed_cuts: bool
    speeds: Speeds = None
    splits_every: int | None = None  # so many steps, a step of one pass is made in two

    def plan(self, samples: int) -> BatchPlan:
        return plan_batch(samples, self.world_size, self.job_limit, fixed_cuts=self.fixed_cuts, speeds=self.speeds)

    def usual_passes(self, plan: BatchPlan) -> list[range]:
        passes = plan.micro_batches(self.rank)
        if passes and self.own_limit:
            return cut_share(range(passes[0].start, passes[-1].stop), self.own_limit)
        return passes

    def passes(self, step: int, plan: BatchPlan) -> list[range]:
        passes = self.usual_passes(plan)
        if self.splits_every and step % self.splits_every == 0 and self.world_size == len(passes) == 1:
            size = len(passes[0])
            return cut_share(passes[0], -(-size // 2)) if size >= _FEWEST_TO_SPLIT else passes
        return passes

    def requests(self, timeline: Timeline, first_step: int) -> Iterator[Request]:
        for step in range(first_step, timeline.base_steps + 1):
            span = timeline.span(step)
            for offsets in self.passes(step, self.plan(span.size)) or [range(0)]:
                yield Request.within(span, offsets)
