"""One job as it trains. A scheduler may see its `report`, and where its workers are."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from steadystep.contract.goodput.batch_size import BatchShape, choose_batch, gain, split_batch
from steadystep.contract.goodput.fitting import fit
from steadystep.contract.goodput.steptime import Placement, StepTimeModel, Timing, Timings
from steadystep_operator.simulation.scenario import PolicyName, Scenario
from steadystep_operator.simulation.workload import Submission

_MEASURING_SECONDS = 10  # of training, and at least one step, before a job reports what is new


@dataclass
class JobReport:
    """What a live job would have told the operator by now."""

    progress_left: float
    timings: Timings = field(default_factory=Timings)
    model: StepTimeModel | None = None
    noise_scale: float = 0
    most_workers: int = 0


class _Worker(NamedTuple):
    node: int
    ready_at: float


class SimulatedJob:
    def __init__(self, submission: Submission, scenario: Scenario) -> None:
        self.submission, self._scenario, self._application = submission, scenario, submission.application
        is_fixed = scenario.fixed_batch or scenario.policy is PolicyName.TIRESIAS
        self.fixed_batch = self._application.only_batch or (submission.batch if is_fixed else None)
        self.limits = self._application.limits
        if self.fixed_batch:
            self.limits = replace(self.limits, base=self.fixed_batch, largest=self.fixed_batch)
        self.report = JobReport(self._application.epoch_ends[-1])
        self.sizes: list[tuple[float, int]] = []  # GPUs held, from each time on
        self.gpu_seconds = 0.0
        self.paused_until = self._now = submission.time
        self.finished_at: float | None = None

        self._workers: list[_Worker] = []
        self._working: list[int] = []  # the nodes of those that have joined
        self._epoch, self._progress = 0, 0.0
        self._batch: BatchShape | None = None
        self._rate = self._noise_scale = 0.0
        self._timing: Timing | None = None  # of the steps that it makes now
        self._report_at = math.inf

    @property
    def nodes(self) -> list[int]:
        """Of each worker, oldest first."""
        return [worker.node for worker in self._workers]

    def place(self, nodes: Sequence[int]) -> None:
        """From now on it holds these GPUs."""
        unfilled, kept = Counter(nodes), []
        for worker in self._workers:
            if unfilled[worker.node]:
                unfilled[worker.node] -= 1
                kept.append(worker)
        if len(kept) == len(nodes) == len(self._workers):
            return
        self._workers = kept + [
            _Worker(node, self._now + self._scenario.joining_seconds) for node in unfilled.elements()
        ]
        if self.sizes and self.sizes[-1][0] == self._now:
            self.sizes.pop()
        self.sizes.append((self._now, len(nodes)))
        self._form_group()

    def next_event(self) -> float:
        joins = (worker.ready_at for worker in self._workers if worker.ready_at > self._now)
        return min(self._epoch_end(), self._report_at, *joins)

    def advance(self, now: float) -> bool:
        """Train until `now`, which is not past the next event. True if there is news for the scheduler."""
        ends = self._application.epoch_ends
        is_epoch_over = now >= self._epoch_end()
        trained = max(0.0, now - max(self._now, self.paused_until))
        self._progress = ends[self._epoch] if is_epoch_over else self._progress + self._rate * trained
        self.report.progress_left = ends[-1] - self._progress
        self.gpu_seconds += len(self._workers) * (now - self._now)
        self._now = now
        if is_epoch_over and self._epoch == len(ends) - 1:
            self.finished_at = now
            self.sizes.append((now, 0))
            return True
        has_news = now >= self._report_at and self._send_report()
        if is_epoch_over:
            self.report.noise_scale = self._noise_scale
            self._epoch += 1
            self._set_pace()
        if len(self._working) < len(self._workers):
            self._form_group()
        return has_news

    def _epoch_end(self) -> float:
        if not self._rate:
            return math.inf
        left = max(0.0, self._application.epoch_ends[self._epoch] - self._progress)
        return max(self._now, self.paused_until) + left / self._rate

    def _form_group(self) -> None:
        ready = sorted(worker.node for worker in self._workers if worker.ready_at <= self._now)
        if ready != self._working:
            self._working, self.paused_until = ready, self._now + self._scenario.resize_seconds
            self._timing, self._report_at = None, math.inf
            self._set_pace()

    def _set_pace(self) -> None:
        """Choose the batch from what the job knows, and look up what then really happens."""
        if not self._working:
            self._rate = 0
            return
        gpus = list(Counter(self._working).values())
        placement, report, limits = Placement(sum(gpus), len(gpus)), self.report, self.limits
        if report.model is None:
            batch = split_batch(limits.base, placement.workers, limits.largest_micro)
        else:
            current = self._batch.global_size if self._batch and self._timing else None
            batch = choose_batch(report.model, placement, limits, report.noise_scale, current)
        if self._timing is None or batch != self._batch:
            pass_seconds, sync_seconds = self._application.step_times.at(gpus, batch.micro_size)
            self._timing = Timing(
                workers=placement.workers,
                nodes=placement.nodes,
                micro_batch_size=batch.micro_size,
                pass_seconds=pass_seconds,
                sync_seconds=sync_seconds,
            )
        step_seconds = batch.accumulation_steps * self._timing.pass_seconds + self._timing.sync_seconds
        self._batch, self._noise_scale = batch, self._application.noise_scale(self._epoch, batch.global_size)
        self._rate = gain(self._noise_scale, self._application.limits.base, batch.global_size) / step_seconds
        due = max(self._now, self.paused_until) + max(_MEASURING_SECONDS, step_seconds)
        self._report_at = min(self._report_at, due)

    def _send_report(self) -> bool:
        report, timing, self._report_at = self.report, self._timing, math.inf
        report.noise_scale = self._noise_scale
        last = report.timings.entries[-1] if report.timings.entries else None
        if timing is None or timing == last:
            return False
        report.timings = report.timings.merged([timing])
        report.model, report.most_workers = fit(report.timings), max(report.most_workers, timing.workers)
        return last is None or last.placement != timing.placement
