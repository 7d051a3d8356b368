"""How the samples of one step are dealt to workers and cut into micro-batches."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from steadystep.contract.settings import MAX_REPLICAS, Experiment, SettingError


@dataclass(frozen=True)
class BatchPlan:
    """For each rank, the sizes of its micro-batches. Ranks take consecutive runs of the step's samples."""

    ranks: tuple[tuple[int, ...], ...]

    @cached_property
    def shares(self) -> tuple[int, ...]:
        return tuple(map(sum, self.ranks))

    @property
    def micro_batch_size(self) -> int:
        return max(max(sizes, default=0) for sizes in self.ranks)

    @cached_property
    def accumulation_steps(self) -> int:
        return max(map(len, self.ranks))

    def micro_batches(self, rank: int) -> list[range]:
        """The rank's micro-batches, as offsets into the step."""
        return _runs(self.ranks[rank], start=sum(self.shares[:rank]))

    def micro_batch_numbers(self) -> list[range]:
        """For each rank, which of the step's micro-batches are its own."""
        return _runs([len(sizes) for sizes in self.ranks])


def plan_batch(
    samples: int,
    world_size: int,
    max_micro_size: int | None,
    *,
    fixed_cuts: bool = False,
    speeds: Sequence[float] | None = None,
) -> BatchPlan:
    """Deal a step, evenly or by speed. With `fixed_cuts` its micro-batches are the same however they are dealt."""
    if not fixed_cuts:
        return BatchPlan(tuple(_cut(share, max_micro_size) for share in _deal(samples, world_size, speeds)))
    sizes = _cut(samples, max_micro_size)
    return BatchPlan(tuple(sizes[run.start : run.stop] for run in _runs(_deal(len(sizes), world_size, speeds))))


def plan_exact_batch(samples: int, world_size: int, max_micro_size: int | None) -> BatchPlan | None:
    """Equal micro-batches on every worker, for a script that knows only their size and number. None if impossible."""
    share, rest = divmod(samples, world_size)
    if rest:
        return None
    small = [size for size in range(1, math.isqrt(share) + 1) if share % size == 0]
    size = max(size for size in (*small, *(share // size for size in small)) if size <= (max_micro_size or share))
    return BatchPlan(((size,) * (share // size),) * world_size)


def exact_sizes(samples: int, workers_per_replica: int, most: int) -> list[int]:
    """The replica counts up to `most` at which `plan_exact_batch` has a plan."""
    return [replicas for replicas in range(1, most + 1) if samples % (replicas * workers_per_replica) == 0]


def full_step_plan(
    experiment: Experiment, replicas: int, workers_per_replica: int, *, exact: bool = False
) -> BatchPlan:
    """With `exact`, all micro-batches are equal; a size at which they cannot be raises SettingError."""
    samples, limit = experiment.global_batch_size, experiment.max_micro_batch_size
    world_size = replicas * workers_per_replica
    if not exact:
        return plan_batch(samples, world_size, limit, fixed_cuts=experiment.bitwise)
    if plan := plan_exact_batch(samples, world_size, limit):
        return plan
    sizes = exact_sizes(samples, workers_per_replica, MAX_REPLICAS)
    near = [*[size for size in sizes if size < replicas][-1:], *[size for size in sizes if size > replicas][:1]]
    advice = f"it can be with {' or '.join(map(str, near))} replicas" if near else "no number of replicas would do"
    raise SettingError("spec.batch.globalSize", f"{samples} cannot be shared equally by {world_size} workers; {advice}")


def cut_share(share: range, limit: int | None) -> list[range]:
    """The micro-batches of a worker that has a limit of its own."""
    return _runs(_cut(len(share), limit), share.start)


def _deal(total: int, workers: int, speeds: Sequence[float] | None) -> tuple[int, ...]:
    """So that the last worker finishes soonest. Each gets at least one, which keeps its speed known."""
    if speeds is None or total <= workers:
        return _split(total, workers)
    pace = (total - workers) / math.fsum(speeds)
    counts = [max(1, int(pace * speed)) for speed in speeds]
    finishes = [((count + 1) / speed, rank) for rank, (count, speed) in enumerate(zip(counts, speeds, strict=True))]
    heapq.heapify(finishes)
    for _ in range(total - sum(counts)):
        rank = finishes[0][1]
        counts[rank] += 1
        heapq.heapreplace(finishes, ((counts[rank] + 1) / speeds[rank], rank))
    return tuple(counts)


def _split(total: int, parts: int) -> tuple[int, ...]:
    size, larger = divmod(total, parts)
    return (size + 1,) * larger + (size,) * (parts - larger)


def _cut(samples: int, limit: int | None) -> tuple[int, ...]:
    # Even pieces, not full ones and a remainder: a last micro-batch of one sample would break BatchNorm.
    return _split(samples, -(-samples // (limit or samples))) if samples else ()


def _runs(lengths: Sequence[int], start: int = 0) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=start))]
