"""A worker's way from one generation to the next."""

import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import torch

from steadystep.contract.messages import Exit, Generation, Report
from steadystep.training.base.device import describe_hardware
from steadystep.training.base.errors import Fenced, GroupBroken
from steadystep.training.checks.hangs import HangWatch
from steadystep.training.checks.probe import Prober
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.comm.vote import Tally
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.fingerprint import Fingerprint
from steadystep.training.elastic.forming import TRIES, FailedFormings
from steadystep.training.elastic.lifecycle import Lifecycle, State
from steadystep.training.elastic.starting import StartingPoint
from steadystep.training.elastic.state_sync import SyncResult, WorkerSummary, sync_state
from steadystep.training.elastic.verifier import Verifier
from steadystep.training.link import trackers
from steadystep.training.link.reporter import Reporter, log
from steadystep.training.storage.output import OutputFolder

# The coordinator usually knows why a group broke. Telling it too soon would get a generation with the dead in it.
_GRACE_SECONDS = 0.25


class Membership:
    """A worker's seat in the job, and the process group that goes with it."""

    def __init__(
        self, context: RunContext, reporter: Reporter, output: OutputFolder | None, device: torch.device, prober: Prober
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
        self.watch = HangWatch(context.options, reporter, self._end_stuck_process, in_framework=prober.collective)
        self.verifier = Verifier(context, reporter, prober, self.watch)
        self.starting_point = StartingPoint(context, output, self.verifier)
        self.undo_step: Callable[[], object] = lambda: None  # makes the state that of the last step, in mid-step
        self._rewinds = not prober.collective  # a framework's loop cannot be put back to an earlier step
        self._proven = False
        self._unproven: SyncResult | None = None
        self._goes_back_to: int | None = None
        self._failed_formings = FailedFormings(reporter)
        self.lifecycle = Lifecycle()

    def join(self, tally: Tally | None, holds_gradient: bool) -> Tally | None:
        """Wait for a seat and form a group. Returns the tally of a step that this worker must still apply."""
        self.generation, rank = self._wait_for_seat()
        self.rank = rank
        self.lifecycle.enter(State.FORMING)
        self._reporter.forming(self.generation)
        self.group = self._link.connect(self.generation, rank, self._device, exchanges=self._options.experiment.bitwise)
        if rank == 0 and self._output:
            self._output.fence(self.generation.number, rank)
        missed = self._level(self.group, tally, holds_gradient=holds_gradient)
        self.lifecycle.enter(State.TRAINING)
        self._failed_formings.clear()
        self._link.update(Report(phase="training", holds_state=True, is_main=rank == 0))
        return missed

    def prove(self) -> None:
        """Collective. A framework's loop calls it, once the script's own hooks have set things up for training."""
        synced, group, self._unproven = self._unproven, self.group, None
        if synced and group:
            try:
                self.verifier.prove(
                    group, synced.source, synced.joiners, loaded=synced.loaded, went_back=synced.went_back
                )
            finally:
                can_differ = self._rewinds and self._options.enforces and (self._link.elastic or group.size > 1)
                if synced.loaded and group.rank == 0 and can_differ:
                    self.starting_point.keep_first_state()
        self._proven = True

    def verify(self, group: Group, *, between_steps: bool = True) -> bool:
        """Collective. Compares the workers' whole states. False if they differed, and have gone back."""
        if self.verifier.states_agree(group, between_steps=between_steps):
            return True
        self._state.is_current, self._goes_back_to = False, self._state.findings.verified_step
        if self._rewinds and not self._state.left_loop:
            self._level(group, None, holds_gradient=False)
            return False
        if self.rank == 0 and self._output:
            self._output.distrust_after(self._goes_back_to)
        raise GroupBroken("the workers' states differ")

    def lose_group(self, fault: GroupBroken | Fenced) -> None:
        gave_up = self.group is not None and self.group.was_given_up  # on a stuck peer, which may be the main one
        was_forming = self.lifecycle.state is State.FORMING
        self.close_group()
        self.lifecycle.enter(State.BROKEN)
        if self._link.elastic:
            saves = gave_up and self._link.must_stop
        else:
            saves = gave_up or (isinstance(fault, GroupBroken) and self.rank == 0)
        if saves:
            self._rescue()
        if not self._link.elastic:
            raise fault  # without a coordinator there is no next generation
        log.info("Lost the group after step %d: %s", self._state.step, fault)
        if was_forming and isinstance(fault, GroupBroken):
            self._count_failed_forming(fault)

    def close_group(self) -> None:
        if self.group:
            self.group.close()
        self.group = None

    def part(self, *, save: bool = False) -> None:
        """Drop the group in good order, at a step on which all have agreed. Raises GroupBroken or Fenced."""
        if self.group and (save or self._link.relaunches):
            self.save_together(self.group)
        self.close_group()
        self.lifecycle.enter(State.WAITING)

    def save_together(self, group: Group) -> None:
        """Collective. Nobody goes on until the checkpoint is on storage."""
        self.verifier.probe_for_checkpoint(group)
        if self.rank == 0 and self._output:
            self._output.save()
        elif self._link.relaunches and not self._options.job.shared_output and os.environ["LOCAL_RANK"] == "0":
            self._rescue()  # any replica may be the next main one, and has only its own folder
        declare(group, Action.HALT, self._state.step)

    def abandon(self, *, intact: bool) -> NoReturn:
        """End a relaunched process whose group is broken. Leaves the group alone: another thread may be stuck in it."""
        self.lifecycle.enter(State.BROKEN)
        self._state.is_current &= intact
        self.undo_step()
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
        trackers.close_all()
        if self._output:
            self._output.close()
        self._link.leave()

    def _level(self, group: Group, tally: Tally | None, *, holds_gradient: bool) -> Tally | None:
        state, digests = self._state, self.verifier.digests
        own = WorkerSummary(
            fingerprint=self._fingerprint.digest,
            hardware=self._hardware,
            step=state.step if state.is_current else None,
            tally=tally,
            holds_gradient=holds_gradient,
            concluding=state.concluding,
            left_loop=state.left_loop,
            proven=self._proven,
            repeatable=state.findings.repeatable,
            mixed_hardware=digests.mixed_hardware,
            goes_back_to=self._goes_back_to,
            invitation=group.invite(),
        )
        synced = sync_state(group, own, state, self._fingerprint, self.starting_point.load)
        self._goes_back_to = None
        state.findings.repeatable &= all(one.repeatable for one in synced.summaries)
        self._note_hardware(synced, group.rank)
        if group.rank == 0:  # before the proof, which may break the group
            if self._output:
                self._output.open_log(resumed=synced.loaded)
            if synced.summaries[0].step is None:
                self._reporter.resumed(state.step, group.size)
        self._proven |= not self._rewinds or (synced.loaded and group.rank == synced.source)
        is_over = state.concluding if synced.loaded else synced.summaries[synced.source].concluding
        self._unproven = None if is_over else synced
        if self._rewinds:
            self.prove()
        self._check_storage_is_shared(group)
        trackers.take_seat(state.step, "" if group.rank else state.run_id)
        return synced.missed

    def _count_failed_forming(self, fault: GroupBroken) -> None:
        assert self.generation is not None
        assert self.rank is not None
        failed, holds_state = self._failed_formings, self._state.is_current
        failed.add(self.generation, fault)
        stops = self._link.must_stop and failed.count > 1
        if stops or failed.count == TRIES:
            self._rescue()
        if stops:
            self.leave()
        if failed.are_too_many(self.rank, holds_state=holds_state):
            failed.give_up(holds_state=holds_state)

    def _end_stuck_process(self, problem: str | None) -> NoReturn:
        """From another thread. With no `problem`, the worker was told to stop."""
        newest = self._link.generation
        peers_go_on = problem and self._link.is_given_up() and newest and len(newest.seats) > 1
        self.lifecycle.enter(State.BROKEN)
        if not peers_go_on:
            self.undo_step()
            # On a device that is itself stuck, so would the copy be.
            saving = threading.Thread(target=self._rescue, kwargs={"probe": False}, daemon=True)
            saving.start()
            saving.join(self._link.timeouts.hang)
        sys.stdout.flush()
        if problem:
            # As a kill, it costs a retry only if the job has not advanced since the last one.
            self._link.update(Report(exit=Exit(code=-signal.SIGKILL, message=problem)))
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            self.leave()
        except BaseException as leaving:
            os._exit(getattr(leaving, "code", 128 + signal.SIGINT))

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
                if self.lifecycle.state is State.BROKEN:
                    self._rescue()  # those that stay may all be joiners
                self.leave()
            heard = generation.number

    def _next_generation(self, after: int) -> Generation:
        if generation := self._link.wait_for_generation(after, _GRACE_SECONDS):
            return generation
        if self.lifecycle.state is State.BROKEN:
            self._link.update(Report(phase="broken"))
        if generation := self._link.wait_for_generation(after, self._link.timeouts.rescue * ((self.rank or 0) + 1)):
            return generation
        self._rescue(is_wanted=lambda: self._link.newest_number <= after)
        return self._link.wait_for_generation(after, math.inf) or self.leave()

    def _rescue(self, *, probe: bool = True, is_wanted: Callable[[], bool] = lambda: True) -> None:
        if self._output and self._state.is_current and self._proven and self.generation and self.rank is not None:
            if probe:
                self.verifier.probe_for_checkpoint(Group.alone(self._device), alone=True)
            try:
                self._output.rescue(self.generation.number, self.rank, is_wanted)
            except OSError as error:
                self._reporter.warn("CheckpointFailed", f"The checkpoint of step {self._state.step} failed: {error}.")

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

    def _note_hardware(self, synced: SyncResult, rank: int) -> None:
        expected = synced.summaries[synced.source].hardware
        others = {one.hardware for one in synced.summaries} - {expected}
        self.verifier.digests.mixed_hardware = bool(others) or any(one.mixed_hardware for one in synced.summaries)
        if others and rank == 0 and self._options.experiment.bitwise:
            self._reporter.warn_once(
                "HardwareDiffers",
                f"A worker has other hardware ({min(others)}) than the job began on ({expected}). "
                "The weights may no longer be the same bit for bit at every size.",
            )
