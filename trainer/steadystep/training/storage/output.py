"""A worker's side of the output folder. Only the main worker writes, but for shards and for a rescue."""

import contextlib
import functools
import os
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from steadystep.contract import env
from steadystep.contract.data.orders import write_values
from steadystep.contract.messages import Report
from steadystep.contract.output import (
    COMPLETED,
    MODEL,
    ORDER,
    RUN,
    Manifest,
    RunInfo,
)
from steadystep.contract.settings import SettingError, StartFrom
from steadystep.contract.timeline import known_total_steps
from steadystep.store import Location, ObjectPath, list_checkpoints, locate
from steadystep.training.base.errors import Fenced, Refusal
from steadystep.training.base.options import RunOptions
from steadystep.training.link.reporter import Reporter
from steadystep.training.sharding.holdings import Holdings
from steadystep.training.state.training_state import Snapshot, TrainingState
from steadystep.training.storage.branching import branch, extend, progress_of, source_folder
from steadystep.training.storage.buffered_log import BufferedStepLog
from steadystep.training.storage.changed_settings import warn_of_kept_settings
from steadystep.training.storage.checkpointer import Checkpointer
from steadystep.training.storage.checkpoints import (
    Reading,
    read_checkpoint,
    stored_state,
)
from steadystep.training.storage.completion import write_model
from steadystep.training.storage.evaluation_log import EvaluationLog
from steadystep.training.storage.rescuers import announced, await_rescuer, staging_folders
from steadystep.training.storage.resuming import check_folder, completed_step, newest_checkpoint, stored_run_id
from steadystep.training.storage.retrying import Retrying
from steadystep.training.storage.step_log import copy_log
from steadystep.training.storage.writers.fencing import Writer
from steadystep.training.storage.writers.folder_writer import FolderWriter, lock_folder
from steadystep.training.storage.writers.object_writer import ObjectWriter


class OutputFolder:
    def __init__(
        self, folder: Location, options: RunOptions, state: TrainingState, holdings: Holdings | None, reporter: Reporter
    ) -> None:
        self._folder, self._options, self._state, self._reporter = folder, options, state, reporter
        self._holdings, self._retrying = holdings, Retrying(state, reporter)
        self._writers: list[Writer] = []  # the last is current; a checkpoint may still be using an earlier one
        self._pending_fence: tuple[int, int] | None = None  # the generation and rank of the next writer
        self._log = BufferedStepLog(state, self._current_writer, self._prepare_takeover, reporter.warn)
        self._background = ThreadPoolExecutor(max_workers=1, thread_name_prefix="steadystep-checkpoint")
        self._evaluations = EvaluationLog(reporter.warn_once)
        self.checkpointer = Checkpointer(options, state, holdings, reporter, self._writers, self._log, self._background)
        self._lock: BinaryIO | None = None
        self._branched_at: int | None = None
        self._has_written_order = False
        if isinstance(folder, ObjectPath):
            state.hold_more_lines()

    def is_complete(self) -> bool:
        return self._retrying.until_reached(lambda: completed_step(self._folder)) == self._state.step

    def seems_unshared(self) -> bool:
        """Ask once the main worker has fenced the folder."""
        job = self._options.job
        return job.shared_output and isinstance(self._folder, Path) and not staging_folders(self._folder, job.job_id)

    def fence(self, generation: int, rank: int) -> None:
        """A worker that holds the job's state outlives a full disk, and tries again with each line of the log."""
        self._pending_fence = generation, rank
        try:
            if env.SETTINGS not in os.environ and rank == 0 and self._lock is None and isinstance(self._folder, Path):
                self._lock = lock_folder(self._folder)
            self._current_writer() if self._state.is_current else self._retrying.until_reached(self._current_writer)
        except OSError as error:
            if self._state.is_current:
                return
            if isinstance(
                error, PermissionError if isinstance(self._folder, Path) else PermissionError | FileNotFoundError
            ):
                raise Refusal(f"The output folder {self._folder} cannot be written: {error.strerror}.") from None
            raise

    def resume(self, *, goes_back: bool) -> bool:
        """Load the newest whole checkpoint, or else the one that the job starts from. False if there is none."""
        return self._retrying.until_reached(lambda: self._resume(goes_back=goes_back))

    def _resume(self, *, goes_back: bool) -> bool:
        experiment, source = self._options.experiment, self._options.job.start_from
        if source and source_folder(source).resolve() == self._folder.resolve():
            raise SettingError("spec.startFrom.path", "is this job's own output folder; a branch needs a new one")
        origin = check_folder(self._folder, experiment, source)
        self._state.run_id = stored_run_id(self._folder) or self._state.run_id
        writer, own = self._current_writer(), self._state.frozen.find() if list_checkpoints(self._folder) else {}
        weights = self._state.sharded_weights().keys() if self._state.is_sharded else None
        read = functools.partial(read_checkpoint, own=own, sharded_weights=weights)
        found = newest_checkpoint(writer, experiment, self._reporter, read, expects_one=not (source or goes_back))
        if found:
            self._go_on_from(*found)
        elif source:
            self._branch(StartFrom.model_validate(dict(source) | {"step": origin.step}) if origin else source, read)
        elif self._holdings:
            self.checkpointer.is_overdue = True  # the main worker has the only other state to go back to
        if not self.is_complete():
            self._writers[-1].remove(self._folder / COMPLETED)
            if list_checkpoints(self._folder, unfinished=True):
                self._writers[-1].remove(self._folder / MODEL)
        return bool(found or source)

    def _go_on_from(self, manifest: Manifest, snapshot: Snapshot) -> None:
        length = known_total_steps(manifest.experiment)
        is_longer = length != known_total_steps(self._options.experiment)
        is_longer |= length is None and manifest.experiment.epochs != self._options.experiment.epochs
        if is_longer:
            extend(snapshot, self._folder, self._state.rescheduler)
        warn_of_kept_settings(snapshot, self._state.rescheduler, self._reporter.warn_once)
        self._state.load(snapshot)
        self.checkpointer.saved_step = self._state.step
        self._reporter.link.update(Report(last_checkpoint=self.checkpointer.saved_step))
        # A script that stopped early would have done so in a longer run too.
        if is_longer and length in (None, progress_of(snapshot)):
            for name in (COMPLETED, MODEL):
                self._writers[-1].remove(self._folder / name)

    def _branch(self, source: StartFrom, read: Reading) -> None:
        writer = self._writers[-1]
        self._state.load(
            branch(source, self._options.experiment, self._state.rescheduler, read, self._reporter.warn_once)
        )
        self._branched_at = self._state.step
        self._write_run_info(writer, StartFrom.model_validate(dict(source) | {"step": self._state.step}))
        copy_log(source_folder(source), self._state.step, writer)
        self.checkpointer.is_overdue = True  # the source may not keep its checkpoint for long

    def read_shards(self, checkpoint: str, rank: int) -> None:
        """This worker's part of the one that the main worker has resumed from."""

        def read() -> None:
            with stored_state(locate(checkpoint)) as stored:
                if self._holdings:
                    self._holdings.read(rank, functools.partial(stored.optimizer_state, self._state))
                else:
                    stored.load_rows(self._state)

        self._retrying.until_reached(read)

    def distrust_after(self, step: int) -> None:
        """Take the checkpoints after this step out of use."""
        self.checkpointer.wait()
        self.checkpointer.saved_step = None
        self._retrying.until_reached(lambda: self._set_aside_after(step))

    def _set_aside_after(self, step: int) -> None:
        writer = self._current_writer()
        writer.check()
        for later, path in list_checkpoints(self._folder).items():
            if later > step:
                writer.set_aside(path)

    def open_log(self, *, resumed: bool = False) -> None:
        """Take the log over, cut back to this worker's step."""
        self._log.begin_takeover()
        self.write_log()
        self.log_evaluations(at_once=not isinstance(self._folder, ObjectPath))
        if resumed:
            self._log.look_for_damage()

    def write_log(self) -> None:
        try:
            if self._log.write_unless_resting():
                self._reporter.storage_works("StepLogFailed")
        except OSError as error:
            self._reporter.storage_failed(
                "StepLogFailed", f"The step log cannot be written: {error}. Training goes on."
            )

    def log_evaluations(self, *, at_once: bool) -> None:
        self._evaluations.text = self._state.evaluations.text
        if self._writers and at_once:
            self._evaluations.write_or_warn(self._writers[-1])
        elif self._writers:
            self._background.submit(self._evaluations.write_or_warn, self._writers[-1])

    def rescue(self, generation: int, rank: int, is_wanted: Callable[[], bool]) -> None:
        """Save without a group, unless a peer saves this step or a later generation has taken over."""
        self.checkpointer.wait()
        timeouts = self._reporter.link.timeouts
        if not await_rescuer(self._folder, self._options.job.job_id, timeouts, is_wanted):
            return
        if self._state.step > max(list_checkpoints(self._folder), default=0):
            with contextlib.suppress(Fenced, Refusal):
                self.fence(generation, rank)
                with announced(self._current_writer(), timeouts):
                    self.open_log()
                    self.checkpointer.save_alone()

    def prepare_completion(self) -> tuple[tuple[str, str], ...]:
        """Save the checkpoint and the model. Returns the renames that make the run complete."""
        self._check_end_of_branch()
        self.checkpointer.save()
        return self._retrying.until_written("The model", self._write_model)

    def _check_end_of_branch(self) -> None:
        """With a stream or an adaptive batch, only now is the run's length known."""
        step, source = self._state.step, self._options.job.start_from
        if step == self._branched_at:
            raise Refusal(
                f"spec.duration: the run ends at step {step}, which it starts from, so it has no step to make."
            )
        if source and (last := max(source.skip_steps, default=0)) > step:
            self._reporter.warn_once("SkipNotReached", f"spec.startFrom.skipSteps has {last}; the run ended at {step}.")

    def _write_model(self) -> tuple[tuple[str, str], ...]:
        self._writers[-1].publish_log()
        self.log_evaluations(at_once=True)
        return write_model(self._writers[-1], self._folder, self._state, self._options.sharding)

    def complete(self) -> None:
        self.prepare_completion()
        writer = self._writers[-1]
        self._retrying.until_written(
            COMPLETED, lambda: writer.write_text(COMPLETED, (writer.staging / COMPLETED).read_bytes().decode())
        )

    def withdraw_model(self) -> None:
        """The one of `prepare_completion`, when the run turns out not to be complete."""
        with contextlib.suppress(Fenced, OSError):
            self._writers[-1].remove(self._folder / MODEL)

    def close(self) -> None:
        self._background.shutdown()
        self._log.close()
        for writer in self._writers:
            writer.close()
        if self._lock:
            self._lock.close()

    def _current_writer(self) -> Writer:
        if self._pending_fence:
            job, timeouts = self._options.job.job_id, self._reporter.link.timeouts
            if isinstance(self._folder, ObjectPath):
                before = self._writers[-1] if self._writers else None
                self._writers[:] = [ObjectWriter(self._folder, job, self._pending_fence, timeouts, before)]
            else:
                spare = list(self._writers) if self.checkpointer.is_writing else []
                self._writers[:] = [*spare, FolderWriter(self._folder, job, *self._pending_fence, spare=spare)]
            self._pending_fence = None
        return self._writers[-1]

    def _prepare_takeover(self, writer: Writer) -> None:
        checkpointer = self.checkpointer
        checkpointer.wait()  # a checkpoint may still be syncing the log that is about to be closed
        if checkpointer.saved_step is not None and not list_checkpoints(self._folder):
            gone = f"The checkpoints in {self._folder} are gone, the one of step {checkpointer.saved_step} too."
            self._reporter.warn("CheckpointsRemoved", f"{gone} Training goes on, and saves a new one at once.")
            checkpointer.saved_step, checkpointer.is_overdue = None, True
        origin = self._options.job.start_from
        with contextlib.suppress(FileNotFoundError, ValidationError):
            stored = RunInfo.model_validate_json((self._folder / RUN).read_bytes())
            origin = stored.origin if self._state.step else origin
        self._write_run_info(writer, origin)

    def _write_run_info(self, writer: Writer, origin: StartFrom | None) -> None:
        if (values := self._options.order_values) and not (self._state.step and (self._folder / ORDER).exists()):
            self._write_order(writer, values)
        info = RunInfo(experiment=self._options.experiment, origin=origin, id=self._state.run_id)
        writer.write_text(RUN, info.model_dump_json(indent=2, exclude=None if origin else {"origin"}))

    def _write_order(self, writer: Writer, values: "array[int]") -> None:
        if not self._has_written_order:
            with writer.creating(ORDER) as file:
                write_values(file, values)
            self._has_written_order = True
