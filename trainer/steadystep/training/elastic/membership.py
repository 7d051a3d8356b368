"""A worker's way from one generation to the next."""

import math
import os
from typing import NoReturn

import torch

from steadystep.contract.messages import Generation, Report
from steadystep.training.base.device import describe_hardware
from steadystep.training.base.errors import Fenced, GroupBroken
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Action, Intent, Tally
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.fingerprint import Fingerprint
from steadystep.training.elastic.lifecycle import Lifecycle, State
from steadystep.training.elastic.state_sync import WorkerSummary, sync_state
from steadystep.training.link.reporter import Reporter, log
from steadystep.training.storage.output import OutputFolder

# The coordinator usually knows why a group broke. Telling it too soon would get a generation with the dead in it.
_GRACE_SECONDS = 0.25


class Membership:
    """A worker's seat in the job, and the process group that goes with it."""

    def __init__(
        self, context: RunContext, reporter: Reporter, output: OutputFolder | None, device: torch.device
    ) -> None:
        """`device` is that of the tensors which the group will carry."""
        self._options, self._state, self._reporter, self._output = context.options, context.state, reporter, output
        self._device = device
        self._link = reporter.link
        self._fingerprint = Fingerprint(context)
        self._hardware = describe_hardware(context.device)
        self.generation: Generation | None = None  # the last that it took, or tried to take, a seat in
        self.group: Group | None = None
        self.rank: int | None = None
        self.started_the_run = False  # it was the main worker when nobody had any state
        self.lifecycle = Lifecycle()

    def join(self, tally: Tally | None, holds_gradient: bool) -> Tally | None:
        """Wait for a seat and form a group. Returns the tally of a step that this worker must still apply."""
        self.generation, rank = self._wait_for_seat()
        self.rank = rank
        self.lifecycle.enter(State.FORMING)
        self._reporter.forming(self.generation)
        self.group = self._link.connect(self.generation, rank, self._device)
        own = WorkerSummary(
            fingerprint=self._fingerprint.digest,
            hardware=self._hardware,
            step=self._state.step if self._state.is_current else None,
            tally=tally,
            holds_gradient=holds_gradient,
            concluding=self._state.concluding,
        )
        if rank == 0 and self._output:
            self._output.fence(self.generation.number, rank)
        missed, hardware = sync_state(self.group, own, self._state, self._fingerprint, self._resume)
        self._check_storage_is_shared(self.group)
        if rank == 0:
            self._warn_of_hardware(*hardware)
            if self._output:
                self._output.open_log()
            if own.step is None:
                self._reporter.resumed(self._state.step, self.group.size)
        self.lifecycle.enter(State.TRAINING)
        self._link.update(Report(phase="training", holds_state=True, is_main=rank == 0))
        return missed

    def lose_group(self, fault: GroupBroken | Fenced) -> None:
        self.close_group()
        self.lifecycle.enter(State.BROKEN)
        if not self._link.elastic:
            if isinstance(fault, GroupBroken) and self.rank == 0:
                self._rescue()
            raise fault  # without a coordinator there is no next generation
        log.info("Lost the group after step %d: %s", self._state.step, fault)

    def close_group(self) -> None:
        if self.group:
            self.group.close()
        self.group = None

    def part(self, *, save: bool = False) -> None:
        """Drop the group in good order, at a step on which all have agreed. Raises GroupBroken or Fenced."""
        if self.group and (save or self._link.relaunches):
            self._save_together(self.group)
        self.close_group()
        self.lifecycle.enter(State.WAITING)

    def abandon(self, *, intact: bool) -> NoReturn:
        """End a relaunched process whose group is broken. Leaves the group alone: another thread may be stuck in it."""
        self.lifecycle.enter(State.BROKEN)
        self._state.is_current &= intact
        self._make_way()

    def hold(self) -> None:
        self.part()
        self.lifecycle.enter(State.HOLDING)
        self._link.update(Report(phase="holding"))

    def finish(self) -> None:
        self.lifecycle.enter(State.FINISHED)
        self._link.update(Report(phase="finished"))

    def leave(self) -> NoReturn:
        self.lifecycle.enter(State.LEFT)
        if self._output:
            self._output.close()
        self._link.leave()

    def _save_together(self, group: Group) -> None:
        if self.rank == 0 and self._output:
            self._output.save()
        elif self._link.relaunches and not self._options.job.shared_output and os.environ["LOCAL_RANK"] == "0":
            self._rescue()  # any replica may be the next main one, and has only its own folder
        Intent(group, Action.HALT, self._state.step).check()  # the others hold the state until it is on storage

    def _make_way(self) -> NoReturn:
        """For the process of the next generation. After a fault, its main worker saves what the survivors hold."""
        assert self.generation is not None
        if (
            self.lifecycle.state is State.BROKEN
            and self._link.rank_in(self._next_generation(self.generation.number)) == 0
        ):
            self._rescue()
        self.leave()

    def _wait_for_seat(self) -> tuple[Generation, int]:
        if self.generation and self._link.relaunches:
            self._make_way()
        heard = self.generation.number if self.generation else 0
        while True:
            generation = self._next_generation(heard)
            rank = self._link.rank_in(generation)
            if rank is not None:
                return generation, rank
            if self.generation:
                self.leave()
            heard = generation.number

    def _next_generation(self, after: int) -> Generation:
        if generation := self._link.wait_for_generation(after, _GRACE_SECONDS):
            return generation
        if self.lifecycle.state is State.BROKEN:
            self._link.update(Report(phase="broken"))
        if generation := self._link.wait_for_generation(after, self._link.timeouts.rescue * ((self.rank or 0) + 1)):
            return generation
        self._rescue()
        return self._link.wait_for_generation(after, math.inf) or self.leave()

    def _rescue(self) -> None:
        if self._output and self._state.is_current and self.generation and self.rank is not None:
            try:
                self._output.rescue(self.generation.number, self.rank)
            except OSError as error:
                self._reporter.warn("CheckpointFailed", f"The checkpoint of step {self._state.step} failed: {error}.")

    def _resume(self) -> bool:
        self.started_the_run = True
        if not self._output:
            return False
        self._output.resume()
        if self._output.is_complete():
            log.warning(
                "steadystep: this run was completed at step %d, so there is nothing to train.", self._state.step
            )
            return True
        if self._state.step:
            log.warning("steadystep: resuming after step %d.", self._state.step)
        return False

    def _check_storage_is_shared(self, group: Group) -> None:
        blind = group.gather(torch.tensor([bool(self._output and self._output.seems_unshared())])).sum().item()
        if not blind:
            self._reporter.storage_works("StorageNotShared")
        elif group.rank == 0:
            self._reporter.storage_failed(
                "StorageNotShared",
                f"{blind} of {group.size} workers cannot see what the main worker writes to the output folder. "
                "If it is lost, so are the checkpoints. Use a volume that all nodes share (ReadWriteMany).",
            )

    def _warn_of_hardware(self, expected: str, *found: str) -> None:
        if (others := set(found) - {expected}) and self._options.experiment.bitwise:
            self._reporter.warn_once(
                "HardwareDiffers",
                f"A worker has other hardware ({min(others)}) than the job began on ({expected}). "
                "The weights may no longer be the same bit for bit at every size.",
            )
