"""One process's micro-batches, in the job's data order, for a framework that accumulates a fixed number of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from steadystep.contract.batch import BatchPlan, plan_batch
from steadystep.contract.timeline import Timeline
from steadystep.training.base.errors import Refusal
from steadystep.training.base.options import RunOptions
from steadystep.training.data.fetching import Fetcher, FetchRequest, MicroBatch
from steadystep.training.data.loading import Loader, LoaderOptions, set_epoch
from steadystep.training.data.streams.timeline import StreamTimeline


@dataclass(frozen=True)
class ProcessRank:
    """Where the framework has put this process."""

    rank: int
    world_size: int
    device: torch.device


@dataclass(frozen=True)
class FedMicroBatch:
    """What is known of a batch that the framework was given."""

    offset: int  # of its first sample in the step
    indexes: tuple[int, ...]  # none for a filler
    samples: int  # in the batch, even a filler's


class MicroBatchFeed:
    """Every process gets as many as the busiest. One with fewer of its own is given fillers, which weigh 0."""

    def __init__(
        self,
        options: RunOptions,
        timeline: Timeline,
        fetcher: Fetcher,
        process: ProcessRank,
        loader: LoaderOptions,
    ) -> None:
        self._timeline, self._process, self._options = timeline, process, loader
        experiment = options.experiment
        own = options.job.device_micro_batch_size or experiment.max_micro_batch_size or experiment.global_batch_size
        self._limit = _least_of_all(own, process)
        self.accumulation_steps = plan_batch(timeline.batch, process.world_size, self._limit).accumulation_steps
        self._fetcher = fetcher
        self._pool = timeline.pool if isinstance(timeline, StreamTimeline) else None
        if self._pool:
            self._pool.start()
            self._options = loader = LoaderOptions()
        self._loader = Loader(self._fetcher, loader, pin_memory=process.device.type == "cuda")

    def plan(self, step: int) -> BatchPlan:
        return plan_batch(self._timeline.span(step).size, self._process.world_size, self._limit)

    def fillers(self, step: int) -> list[bool]:
        """For each of this process's micro-batches, whether it is one."""
        return [is_filler for _, is_filler in self._micro_batches(step)]

    def announce_epoch(self, step: int) -> None:
        if self._options.sets_epoch:
            set_epoch(self._fetcher.dataset, self._timeline.span(step).epoch)

    def start_at(self, step: int) -> None:
        """For the rest of its epoch: by the next, the script may have changed the dataset."""
        if not self._options.persistent_workers:
            self._loader.close()
        self._loader.serve(self._requests(step))
        self._loader.start()

    def batches(self, step: int) -> Iterator[tuple[FedMicroBatch, Any]]:
        for offsets, is_filler in self._micro_batches(step):
            indexes, batch, size = self._loader.take()
            if not size:
                raise Refusal(
                    f"The collate function left nothing of the samples {list(indexes)}. A framework needs a batch."
                )
            yield FedMicroBatch(offsets.start, () if is_filler else tuple(indexes), size), batch

    def fetch_apart(self, positions: range) -> MicroBatch:
        """Of the first epoch, without disturbing what is prefetched."""
        return self._fetcher.for_probe(positions)

    def close(self) -> None:
        self._loader.close()
        if self._pool:
            self._pool.close()

    def _micro_batches(self, step: int) -> list[tuple[range, bool]]:
        plan = self.plan(step)
        own, filler = plan.micro_batches(self._process.rank), plan.micro_batches(0)[0]
        return [(offsets, False) for offsets in own] + [(filler, True)] * (self.accumulation_steps - len(own))

    def _requests(self, first_step: int) -> Iterator[FetchRequest]:
        epoch_end = self._timeline.pass_of(first_step) * self._timeline.steps_per_epoch
        for step in range(first_step, min(epoch_end, self._timeline.total_steps) + 1):
            for offsets, _ in self._micro_batches(step):
                yield FetchRequest.within(self._timeline.span(step), offsets)


def _least_of_all(number: int, process: ProcessRank) -> int:
    if process.world_size == 1:
        return number
    least = torch.tensor([number], device=process.device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)
