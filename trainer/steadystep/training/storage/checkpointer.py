"""Decides when a checkpoint is due, and saves it: in the background, at once, or in shards."""

import contextlib
import functools
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from steadystep.contract import env
from steadystep.contract.messages import Report
from steadystep.training.base.errors import Fenced, Refusal
from steadystep.training.base.options import RunOptions
from steadystep.training.comm.group import Group
from steadystep.training.link.reporter import Reporter
from steadystep.training.sharding.holdings import Holdings
from steadystep.training.state.training_state import Snapshot, TrainingState
from steadystep.training.storage.buffered_log import BufferedStepLog
from steadystep.training.storage.checkpoints import (
    Draft,
    drafting,
    write_checkpoint,
)
from steadystep.training.storage.retrying import Retrying
from steadystep.training.storage.shards import write_shards
from steadystep.training.storage.writers.fencing import Writer


class Checkpointer:
    def __init__(
        self,
        options: RunOptions,
        state: TrainingState,
        holdings: Holdings | None,
        reporter: Reporter,
        writers: Sequence[Writer],
        log: BufferedStepLog,
        background: ThreadPoolExecutor,
    ) -> None:
        """`writers` is the output folder's own list, of which the last is current."""
        self._options, self._state, self._holdings, self._reporter = options, state, holdings, reporter
        self._writers, self._log, self._background = writers, log, background
        self._retrying = Retrying(state, reporter)
        # Shards that lie in as many folders as there are replicas could never be put together.
        self.is_enabled = not state.is_sharded or options.job.shared_output or env.AGENT not in os.environ
        self.saved_step: int | None = None
        self._saved_at, self.is_overdue = time.monotonic(), False
        self._stored_frozen: set[str] = set()  # by digest: what a checkpoint need not copy
        self._writing: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def is_due(self, step: int) -> bool:
        policy = self._options.job.checkpoint
        if self._writers and self._writers[-1].is_cut_off:
            self.is_overdue = True  # as soon as the store is back
            return False
        if self.is_overdue or (policy.every_steps and step % policy.every_steps == 0):
            return True
        return policy.every_seconds is not None and time.monotonic() - self._saved_at >= policy.every_seconds

    def save_in_background(self) -> None:
        """Blocks only to copy the state, and while the checkpoint before is still being written."""
        while self._writing and self.is_writing and not self._writers[-1].is_cut_off:
            wait([self._writing], self._reporter.link.timeouts.heartbeat)
        if self._writers and self._writers[-1].is_cut_off:
            self.is_overdue = True
            return
        self.wait()
        if self.saved_step != self._state.step and not self._log.awaits_takeover:
            self._saved_at, self.is_overdue = time.monotonic(), False
            snapshot = self._snapshot()
            self._writing = self._background.submit(self._save_or_warn, self._writers[-1], snapshot)

    def save(self) -> None:
        """Holds the state until storage takes it."""
        self._retrying.until_written("The checkpoint", self._save_now)

    def _save_now(self) -> None:
        self.wait()
        self._log.catch_up()
        self._reporter.storage_works("StepLogFailed")
        if self.saved_step != self._state.step and not self._state.is_sharded:
            self._save(self._writers[-1], self._snapshot())

    def save_shards(self, group: Group, *, insists: bool = True) -> None:
        """Collective, and nothing without sharding. Unless it `insists`, a failure is only told of."""
        if not self._state.is_sharded:
            return
        if insists:
            self._retrying.until_written("The checkpoint", lambda: self._save_shards(group, insists=True))
            return
        try:
            self._save_shards(group, insists=False)
        except OSError as error:
            if group.rank == 0:
                self._tell_of_failure(self._state.step, error)

    def _save_shards(self, group: Group, *, insists: bool) -> None:
        holdings, snapshot = self._holdings, self._snapshot()
        names = [holdings.names[index] for index in holdings.first_held_by(group)] if holdings else None
        opening = functools.partial(self._open_draft, snapshot, insists=insists)
        if write_shards(group, self._state, snapshot, names, opening) and group.rank == 0:
            self._note_saved(snapshot)

    def _open_draft(self, snapshot: Snapshot, *, insists: bool) -> contextlib.AbstractContextManager[Draft | None]:
        self._saved_at = time.monotonic()
        self.is_overdue = not insists and (self._log.awaits_takeover or self._writers[-1].is_cut_off)
        if not self.is_enabled:
            self._reporter.warn_once(
                "NoCheckpoints",
                "With neither a claim nor a uri, a sharded job saves only its model. After a pause, a relaunch or "
                "a size that is too small, it starts over.",
            )
        if self.is_overdue or self.saved_step == self._state.step or not self.is_enabled:
            return contextlib.nullcontext()
        self.wait()
        self._log.catch_up()
        self._log.sync_through(self._state.step)
        experiment, keep = self._options.experiment, self._options.job.checkpoint.keep
        return drafting(self._writers[-1], snapshot, experiment, keep, unfinished=snapshot["left_loop"])

    def _snapshot(self) -> Snapshot:
        if self._options.verifies and (name := self._state.first_non_finite()):
            problem = f"After step {self._state.step}, {name} is not finite"
            if self._options.enforces:
                raise Refusal(f"{problem}, so nothing more is saved. The checkpoints before it are kept.")
            self._reporter.warn_once("NonFiniteState", f"{problem}. It is saved even so, as verification is Warn.")
        unfinished = self._state.left_loop and not self._state.body_has_ended
        if self._state.is_sharded:  # which is written before training goes on
            return self._state.snapshot(copy_tensors=False) | {"left_loop": unfinished}
        frozen = self._state.frozen.find()
        stored = [place for place in frozen if place[2] in self._stored_frozen]
        return self._state.snapshot(copy_tensors=True, frozen=frozen, without=stored) | {"left_loop": unfinished}

    def save_alone(self) -> None:
        """One try, by a worker that has the whole state and no group."""
        if self._state.is_sharded:
            self._save_shards(Group.alone(torch.device("cpu")), insists=True)
        self._save_now()

    def wait(self) -> None:
        if self._writing:
            wait([self._writing])
            self._writing.result()

    def _save(self, writer: Writer, snapshot: Snapshot) -> None:
        self._log.sync_through(snapshot["step"])
        self._stored_frozen = set()  # if this fails, their file may be gone
        write_checkpoint(
            writer,
            snapshot,
            self._options.experiment,
            self._options.job.checkpoint.keep,
            unfinished=snapshot["left_loop"],
        )
        self._stored_frozen = {digest for *_, digest in snapshot["frozen"]}
        self._note_saved(snapshot)

    def _note_saved(self, snapshot: Snapshot) -> None:
        if snapshot["left_loop"]:
            return
        self.saved_step = snapshot["step"]
        self._reporter.storage_works("CheckpointFailed")
        self._reporter.link.update(Report(last_checkpoint=self.saved_step))

    def _save_or_warn(self, writer: Writer, snapshot: Snapshot) -> None:
        try:
            self._save(writer, snapshot)
        except Fenced:
            pass  # the successor saves from here on
        except OSError as error:
            self._tell_of_failure(snapshot["step"], error)

    def _tell_of_failure(self, step: int, error: OSError) -> None:
        message = f"The checkpoint of step {step} failed: {error}. Earlier ones are kept."
        self._reporter.storage_failed("CheckpointFailed", message)
