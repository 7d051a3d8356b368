"""What a worker tells its user and its coordinator about the run."""

import hashlib
import logging
import time
from collections.abc import Mapping

from steadystep.contract.goodput.batch_size import split_batch
from steadystep.contract.goodput.steptime import Placement, StepTimeModel
from steadystep.contract.messages import (
    MAX_METRICS,
    MAX_RECENT,
    Cause,
    Generation,
    LastStep,
    Progress,
    Report,
    Resize,
    with_notice,
)
from steadystep.contract.steplog import SkipReason, StepRecord
from steadystep.contract.timeline import Timeline
from steadystep.training.comm.vote import Tally
from steadystep.training.link.base import Link

log = logging.getLogger("steadystep")

_SKIPPED: dict[SkipReason | None, tuple[str, str]] = {
    "overflow": ("Overflow", "overflowed in fp16, so its update was skipped and the loss scale lowered"),
    "no-targets": ("NoTargets", "had no target to learn from, so its update was skipped"),
}


class Reporter:
    """Puts progress, resizes and warnings into the report. Any thread may warn."""

    def __init__(self, link: Link, timeline: Timeline) -> None:
        self.link = link
        self._timeline = timeline
        self._warned_of: set[str] = set()
        self._members = ""
        self._micro_limit: int | None = None
        self._metrics: dict[str, float | None] = {}  # the newest of each of the first few names

    def warn(self, reason: str, message: str) -> None:
        """Goes to the worker's log, and on a cluster to the job's events."""
        log.warning("steadystep: warning: %s", message)
        with self.link.lock:
            self.link.update(Report(notices=with_notice(self.link.report.notices, reason, message)))

    def warn_once(self, reason: str, message: str) -> None:
        if reason not in self._warned_of:
            self._warned_of.add(reason)
            self.warn(reason, message)

    def storage_failed(self, reason: str, message: str) -> None:
        """Warns, and stays in the job's status until `storage_works` is called for the same reason."""
        with self.link.lock:
            if not self._has_problem(reason):
                self.warn(reason, message)
                self.link.update(Report(storage_problem=self.link.report.notices[-1]))

    def storage_works(self, reason: str) -> None:
        with self.link.lock:
            if self._has_problem(reason):
                self.link.update(Report(storage_problem=None))

    def forming(self, generation: Generation) -> None:
        # A resize is put down to what began it, even if a repair had to follow.
        if (last := self.link.last_step) and last.cause in (None, "reconfigure"):
            self._measure_from(last.time, last.members, last.world_size, generation.cause)
        self._members = hashlib.sha256(repr(generation.seats).encode()).hexdigest()
        self.link.update(Report(phase="forming", generation=generation.number))

    def resumed(self, step: int, world_size: int) -> None:
        total, samples = self._known_total, self._timeline.samples_after(step)
        progress = Progress(step=step, total_steps=total, samples=samples, world_size=world_size)
        self.link.update(Report(progress=progress, resumed_from=step))

    def body_finished(self) -> None:
        """The script's own work between two steps, such as an evaluation, is no part of a pause."""
        if last := self.link.last_step:
            self._measure_from(time.monotonic(), last.members, last.world_size)

    def step_finished(self, record: StepRecord, generation: Generation, *, is_main: bool) -> None:
        now, before = time.monotonic(), self.link.last_step
        self._measure_from(now, self._members, record.world_size)
        if not is_main:
            return
        if before and before.cause and before.members != self._members:
            resize = Resize(
                generation=generation.number,
                cause=before.cause,
                after_step=record.step - 1,
                from_world_size=before.world_size,
                to_world_size=record.world_size,
                pause_seconds=now - before.time,
            )
            self.link.update(Report(resizes=(*self.link.report.resizes, resize)[-MAX_RECENT:]))
        if record.skipped in _SKIPPED:
            reason, what = _SKIPPED[record.skipped]
            self.warn_once(reason, f"Step {record.step} {what}. The step log marks every such step as skipped.")

    def progressed(
        self,
        record: StepRecord,
        tally: Tally,
        model: StepTimeModel | None,
        placement: Placement,
        non_finite_steps: int,
        evaluation: Mapping[str, float],
    ) -> None:
        timeline, seconds_left = self._timeline, None
        if tally.samples >= timeline.batch:  # an epoch's short step says nothing of the limit
            self._micro_limit = tally.micro_batch_size if tally.accumulation_steps > 1 else None
        if model and not timeline.is_open_ended:
            shape = split_batch(timeline.batch, placement.workers, self._micro_limit)
            seconds = model.step_seconds(placement, shape.micro_size, shape.accumulation_steps)
            seconds_left = min(round(seconds * (timeline.total_steps - record.step)), 2**62)
        self._metrics = dict(list((self._metrics | (record.metrics or {})).items())[:MAX_METRICS])
        progress = Progress(
            step=record.step,
            total_steps=self._known_total,
            samples=timeline.samples_after(record.step),
            world_size=record.world_size,
            micro_batch_size=tally.micro_batch_size,
            accumulation_steps=tally.accumulation_steps,
            learning_rate=record.lr,
            loss=record.loss,
            grad_norm=record.grad_norm,
            metrics={name: value for name, value in self._metrics.items() if value is not None} or None,
            evaluation=dict(evaluation) or None,
            global_batch_size=record.global_batch_size,
            noise_scale=tally.noise_scale,
            step_time=model,
            work_left=None if timeline.is_open_ended else timeline.base_steps - timeline.progress_after(record.step),
            seconds_left=seconds_left,
            non_finite_steps=non_finite_steps,
        )
        self.link.update(Report(progress=progress))

    def evaluated(self, newest: Mapping[str, float]) -> None:
        if progress := self.link.report.progress:
            self.link.update(Report(progress=Progress.model_validate(dict(progress) | {"evaluation": newest or None})))

    def finiteness(self, record: StepRecord, tally: Tally) -> None:
        problem = f"Step {record.step} had a loss or a gradient that is not finite"
        samples = f"Its cause may be among the samples {', '.join(map(str, tally.suspects))}."
        if record.skipped == "non-finite":
            self.warn("NonFinite", f"{problem}, so its update was skipped. {samples}")
        elif tally.non_finite and not record.skipped:
            self.warn_once("NonFinite", f"{problem}. It was applied even so, as verification is Warn. {samples}")
        elif tally.second_try:
            self.warn("NonFiniteOnce", f"{problem}, but only at its first try. If this recurs, suspect a device.")

    @property
    def _known_total(self) -> int:
        return 0 if self._timeline.is_open_ended else self._timeline.total_steps

    def _measure_from(self, moment: float, members: str, world_size: int, cause: Cause | None = None) -> None:
        self.link.last_step = LastStep(time=moment, members=members, world_size=world_size, cause=cause)

    def _has_problem(self, reason: str) -> bool:
        problem = self.link.report.storage_problem
        return problem is not None and problem.reason == reason
