"""What a worker tells its user and its coordinator about the run."""

import hashlib
import logging
import time

from steadystep.contract.goodput import split_batch
from steadystep.contract.messages import MAX_RECENT, MAX_TEXT, Generation, LastStep, Notice, Progress, Resize
from steadystep.contract.steplog import StepRecord
from steadystep.contract.steptime import Placement, StepTimeModel
from steadystep.contract.timeline import Timeline
from steadystep.training.comm.vote import Tally
from steadystep.training.link.base import Link

log = logging.getLogger("steadystep")

_SKIPPED = {
    "overflow": ("Overflow", "overflowed in fp16, so its update was skipped and the loss scale lowered"),
    "no-targets": ("NoTargets", "had no target to learn from, so its update was skipped"),
}


class Reporter:
    """Puts progress, resizes and warnings into the report. Any thread may warn."""

    def __init__(self, link: Link, timeline: Timeline) -> None:
        self.link = link
        self._timeline = timeline
        self._notices = 0
        self._warned_of: set[str] = set()
        self._members = ""
        self._micro_limit: int | None = None

    def warn(self, reason: str, message: str) -> None:
        """Goes to the worker's log, and on a cluster to the job's events."""
        log.warning("steadystep: warning: %s", message)
        self._notices += 1
        notice = Notice(number=self._notices, reason=reason, message=message[:MAX_TEXT])
        self.link.update(notices=(*self.link.report.notices, notice)[-MAX_RECENT:])

    def warn_once(self, reason: str, message: str) -> None:
        if reason not in self._warned_of:
            self._warned_of.add(reason)
            self.warn(reason, message)

    def storage_failed(self, reason: str, message: str) -> None:
        """Warns, and stays in the job's status until `storage_works` is called for the same reason."""
        problem = self.link.report.storage_problem
        if problem is None or problem.reason != reason:
            self.warn(reason, message)
            self.link.update(storage_problem=self.link.report.notices[-1])

    def storage_works(self, reason: str) -> None:
        problem = self.link.report.storage_problem
        if problem and problem.reason == reason:
            self.link.update(storage_problem=None)

    def forming(self, generation: Generation) -> None:
        # A resize is put down to what began it, even if a repair had to follow.
        if (last := self.link.last_step) and last.cause in (None, "reconfigure"):
            self.link.last_step = last.model_copy(update={"cause": generation.cause})
        self._members = hashlib.sha256(repr(generation.seats).encode()).hexdigest()
        self.link.update(phase="forming", generation=generation.number)

    def resumed(self, step: int, world_size: int) -> None:
        self.link.update(progress=self._progress(step, world_size, 0, 0), resumed_from=step)

    def step_finished(self, record: StepRecord, generation: Generation, *, is_main: bool) -> None:
        now, before = time.monotonic(), self.link.last_step
        self.link.last_step = LastStep(time=now, members=self._members, world_size=record.world_size)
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
            self.link.update(resizes=(*self.link.report.resizes, resize)[-MAX_RECENT:])
        if record.skipped:
            reason, what = _SKIPPED[record.skipped]
            self.warn_once(reason, f"Step {record.step} {what}. The step log marks every such step as skipped.")

    def progressed(self, record: StepRecord, tally: Tally, model: StepTimeModel | None, placement: Placement) -> None:
        timeline = self._timeline
        figures: dict[str, object] = {
            "learning_rate": record.lr,
            "loss": record.loss,
            "global_batch_size": record.global_batch_size,
            "noise_scale": tally.noise_scale,
            "step_time": model,
            "work_left": float(timeline.base_steps - timeline.progress_after(record.step)),
        }
        if tally.samples >= timeline.batch:  # an epoch's short step says nothing of the limit
            self._micro_limit = tally.micro_batch_size if tally.accumulation_steps > 1 else None
        if model:
            _, micro_size, accumulation_steps = split_batch(timeline.batch, placement.workers, self._micro_limit)
            seconds = model.step_seconds(placement, micro_size, accumulation_steps) * (timeline.total_steps - record.step)
            figures["seconds_left"] = min(round(seconds), 2**62)
        progress = self._progress(record.step, record.world_size, tally.micro_batch_size, tally.accumulation_steps)
        self.link.update(progress=progress.model_copy(update=figures))

    def _progress(self, step: int, world_size: int, micro_batch_size: int, accumulation_steps: int) -> Progress:
        return Progress(
            step=step,
            total_steps=self._timeline.total_steps,
            samples=self._timeline.samples_after(step),
            world_size=world_size,
            micro_batch_size=micro_batch_size,
            accumulation_steps=accumulation_steps,
        )
