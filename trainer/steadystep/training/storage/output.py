"""A worker's side of the output folder. Only the main worker writes, except to rescue a broken group's state."""

import contextlib
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from steadystep.contract.output import COMPLETED, MODEL, RUN, Completion, RunInfo
from steadystep.training.errors import Fenced, Refusal
from steadystep.training.options import Options
from steadystep.training.plain_state import weights_sha256
from steadystep.training.reporting import Reporter
from steadystep.training.state import Snapshot, TrainingState
from steadystep.training.storage.checkpoints import list_checkpoints, save_tensors, write_checkpoint
from steadystep.training.storage.claim import Claim, is_claimed_by
from steadystep.training.storage.resuming import check_folder, completed_step, newest_snapshot
from steadystep.training.storage.step_log import StepLog

_WAIT_FACTOR = 10  # times as long as a failed attempt took


class Output:
    def __init__(self, folder: Path, options: Options, state: TrainingState, reporter: Reporter) -> None:
        self._folder, self._options, self._state, self._reporter = folder, options, state, reporter
        self._claims: list[Claim] = []  # the last is current; a checkpoint may still be using an earlier one
        self._unclaimed: tuple[int, int] | None = None  # the generation and rank of a claim that is still to be made
        self._log: StepLog | None = None
        self._log_is_due = False  # it is still to be taken over
        self._log_kept_through = 0
        self._retry_at = 0.0
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="steadystep-checkpoint")
        self._writing: Future[None] | None = None
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()

    def is_complete(self) -> bool:
        return completed_step(self._folder) == self._state.step

    def seems_unshared(self) -> bool:
        """Ask once the main worker has made its claim."""
        return self._options.job.shared_output and not is_claimed_by(self._folder, self._options.job.job_id)

    def claim(self, generation: int, rank: int) -> None:
        """A worker that holds the job's state outlives a full disk, and tries again with each line of the log."""
        self._unclaimed = generation, rank
        try:
            self._make_claim()
        except OSError as error:
            if self._state.is_current:
                return
            if isinstance(error, PermissionError):
                raise Refusal(f"The output folder {self._folder} cannot be written: {error.strerror}.") from None
            raise

    def resume(self) -> None:
        """Load the newest whole checkpoint, if there is one."""
        check_folder(self._folder, self._options.experiment)
        if snapshot := newest_snapshot(self._folder, self._options.experiment, self._reporter):
            self._state.load(snapshot)
            self._saved_step = self._state.step
            self._reporter.link.update(last_checkpoint=self._saved_step)
        if not self.is_complete():
            self._claims[-1].remove(self._folder / COMPLETED)

    def open_log(self) -> None:
        """Take the log over, cut back to this worker's step."""
        self._log_is_due, self._log_kept_through, self._retry_at = True, self._state.step, 0.0
        self.write_log()

    def write_log(self) -> None:
        if (started := time.monotonic()) < self._retry_at:
            return
        try:
            self._update_log()
        except OSError as error:
            if self._log_is_due:  # that copies the whole log, so it must not be tried at every step
                self._retry_at = started + _WAIT_FACTOR * (time.monotonic() - started)
            self._reporter.storage_failed(
                "StepLogFailed", f"The step log cannot be written: {error}. Training goes on."
            )

    def checkpoint_is_due(self) -> bool:
        policy = self._options.job.checkpoint
        if policy.every_steps and self._state.step % policy.every_steps == 0:
            return True
        return policy.every_seconds is not None and time.monotonic() - self._saved_at >= policy.every_seconds

    def save_in_background(self) -> None:
        """Blocks only to copy the state, and while the checkpoint before is still being written."""
        self._wait()
        if self._saved_step != self._state.step and not self._log_is_due:
            self._saved_at = time.monotonic()
            snapshot = self._state.snapshot(copy_tensors=True)
            self._writing = self._writer.submit(self._save_or_warn, self._claims[-1], snapshot)

    def save(self) -> None:
        self._wait()
        if self._log_is_due:
            self._update_log()
        if self._saved_step != self._state.step:
            self._save(self._claims[-1], self._state.snapshot(copy_tensors=True))

    def rescue(self, generation: int, rank: int) -> None:
        """Save without a group, unless a peer has saved this step or a later generation has taken over."""
        self._wait()
        if self._state.step > max(list_checkpoints(self._folder), default=0):
            with contextlib.suppress(Fenced):
                self.claim(generation, rank)
                self.open_log()
                self.save()

    def complete(self) -> None:
        self.save()
        claim, weights = self._claims[-1], self._state.weights()
        with claim.publishing(self._folder / MODEL) as draft:
            save_tensors(weights, draft)
        completion = Completion(step=self._state.step, weights_sha256=weights_sha256(weights))
        claim.write_text(COMPLETED, completion.model_dump_json(indent=2))

    def close(self) -> None:
        """The claim stays on storage: it is what fences earlier generations."""
        self._writer.shutdown()
        if self._log:
            self._log.close()

    def _make_claim(self) -> None:
        if self._unclaimed:
            busy = self._writing is not None and not self._writing.done()
            spare = self._claims if busy else []
            claim = Claim(self._folder, self._options.job.job_id, *self._unclaimed, spare=spare)
            self._claims, self._unclaimed = [*spare, claim], None

    def _update_log(self) -> None:
        self._make_claim()
        claim = self._claims[-1]
        claim.check()
        if self._log_is_due and not (self._log and self._log.is_published()):
            self._wait()
            if self._log:
                self._log.close()
            self._log = None
            claim.write_text(RUN, RunInfo(experiment=self._options.experiment).model_dump_json(indent=2))
            self._log = StepLog(claim, self._log_kept_through)
        self._log_is_due = False
        if self._log:
            self._log.catch_up(self._state.recent_lines)
        self._reporter.storage_works("StepLogFailed")

    def _wait(self) -> None:
        if self._writing:
            wait([self._writing])
            self._writing.result()

    def _save(self, claim: Claim, snapshot: Snapshot) -> None:
        if self._log:
            if self._log.last_step < snapshot["step"] and self._state.recent_lines:
                raise OSError("the step log could not be written up to this step")
            self._log.sync()
        write_checkpoint(claim, snapshot, self._options.experiment, self._options.job.checkpoint.keep)
        self._saved_step = snapshot["step"]
        self._reporter.storage_works("CheckpointFailed")
        self._reporter.link.update(last_checkpoint=self._saved_step)

    def _save_or_warn(self, claim: Claim, snapshot: Snapshot) -> None:
        try:
            self._save(claim, snapshot)
        except Fenced:
            pass  # the successor saves from here on
        except OSError as error:
            message = f"The checkpoint of step {snapshot['step']} failed: {error}. Earlier ones are kept."
            self._reporter.storage_failed("CheckpointFailed", message)
