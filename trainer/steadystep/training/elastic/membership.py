"""A worker's way from one generation to the next."""

import functools
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import torch

from steadystep.contract.messages import Exit, Generation, Report
from steadystep.training.base.errors import Fenced, GroupBroken, Refusal
from steadystep.training.checks.hangs import HangWatch
from steadystep.training.checks.probe import Prober
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.comm.vote import Readiness, Tally
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.forming import TRIES, FailedFormings
from steadystep.training.elastic.leveller import Leveller
from steadystep.training.elastic.lifecycle import Lifecycle, State
from steadystep.training.elastic.next_group import NextGroup, is_large, is_worth_preparing
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.elastic.verifier import Verifier
from steadystep.training.link import trackers
from steadystep.training.link.reporter import Reporter, log
from steadystep.training.sharding.holdings import Holdings
from steadystep.training.storage.output import OutputFolder

# The coordinator usually knows why a group broke. Telling it too soon would get a generation with the dead in it.
_GRACE_SECONDS = 0.25


class Membership:
    """A worker's seat in the job, and the process group that goes with it."""

    def __init__(
        self, context: RunContext, reporter: Reporter, output: OutputFolder | None, device: torch.device, prober: Prober
    ) -> None:
        """`device` is that of the tensors which the group will carry."""
        self._context, self._options, self._state = context, context.options, context.state
        self._reporter, self._link, self._output, self._device = reporter, reporter.link, output, device
        self.generation: Generation | None = None  # the last that it took, or tried to take, a seat in
        self.group: Group | None = None
        self.rank: int | None = None
        self.watch = HangWatch(context.options, reporter, self._end_stuck_process, in_framework=prober.collective)
        self.verifier = Verifier(context, reporter, prober, self.watch)
        self._leveller = Leveller(context, reporter, output, self.verifier, rewinds=not prober.collective)
        self.starting_point = self._leveller.starting_point
        self.undo_step: Callable[[], object] = lambda: None  # makes the state that of the last step, in mid-step
        self._next: NextGroup | None = None
        self._failed_formings = FailedFormings(reporter)
        self.lifecycle = Lifecycle()

    @property
    def formed_group(self) -> Group | None:
        """The group, unless `join` has still to be called."""
        return None if self.lifecycle.state is State.FORMING else self.group

    def join(self, tally: Tally | None, step: StepTransaction | None) -> Tally | None:
        """Wait for a seat and form a group. Returns the tally of the `step`, if this worker must still apply it."""
        group = self.group or self._take_seat()
        assert self.generation is not None
        levelled = self._leveller.level(group, self.generation, tally, step)
        if levelled.is_done:
            self.lifecycle.enter(State.TRAINING)
            self._failed_formings.clear()
            if levelled.shortage:
                self._await_room(group, levelled.shortage)
            else:
                is_main = group.rank == 0
                self._link.update(
                    Report(phase="training", holds_state=True, is_main=is_main, preloading=False, does_not_fit=None)
                )
        return levelled.missed

    def prove(self) -> None:
        """Collective. A framework's loop calls it, once the script's own hooks have set things up for training."""
        if self.group:
            self._leveller.prove(self.group)

    def verify(self, group: Group, *, between_steps: bool = True) -> bool:
        """Collective. Compares the workers' whole states. False if they differed, and have gone back."""
        if self.verifier.states_agree(group, between_steps=between_steps):
            return True
        self._state.is_current, self._leveller.goes_back_to = False, self._state.findings.verified_step
        if self._leveller.rewinds and not self._state.left_loop:
            assert self.generation is not None
            self._leveller.level(group, self.generation, None, None)
            return False
        if self.rank == 0 and self._output:
            self._output.distrust_after(self._state.findings.verified_step)
        raise GroupBroken("the workers' states differ")

    def prepare_next(self, newest: Generation | None) -> Readiness:
        """Begins to make the newest generation's group, if that is worth doing while this one trains on."""
        present = self.generation
        if self._next and self._next.generation != newest:
            self._drop_next()
        if newest and present and newest.number > present.number and not self._next:
            if not is_worth_preparing(self._context, self._link, present, newest):
                return Readiness.NONE
            rank = self._link.rank_in(newest)
            connect = None if rank is None else functools.partial(self._connect, newest, rank)
            self._link.prepare(present, newest)
            self._next = NextGroup(self._context, present, newest, connect)
        return self._next.readiness if self._next else Readiness.NONE

    def preload_joiners(self, tally: Tally) -> None:
        """Just before the optimizer steps."""
        if self._next and tally.readiness >= Readiness.SENDING:
            self._next.send(self._leveller.meet_to_preload)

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
        elif self.group and self._context.holdings and self._link.elastic:
            self._hand_over_shards(self.group, self._context.holdings)
        self.close_group()
        self.lifecycle.enter(State.WAITING)

    def save_together(self, group: Group) -> None:
        """Collective. Nobody goes on until the checkpoint is on storage."""
        self.verifier.probe_for_checkpoint(group)
        if self._output:
            self._output.checkpointer.save_shards(group)
        if self.rank == 0 and self._output:
            self._output.checkpointer.save()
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
        if self.group and self.generation and self._context.holdings and not self._link.relaunches:
            if self.generation.hold_after == 0 and self._state.step:
                self.save_together(self.group)  # nobody could alone, if the replacements never come
            self._link.update(Report(phase="holding"))
            self._link.wait_for_generation(self.generation.number, math.inf)  # which tells who must hand over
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

    def close(self) -> None:
        self.watch.close()
        self.close_group()
        self._drop_next()

    def _take_seat(self) -> Group:
        self.generation, rank = self._wait_for_seat()
        self.rank = rank
        self.lifecycle.enter(State.FORMING)
        self._reporter.forming(self.generation)
        if self._next and self._next.generation != self.generation:
            self._drop_next()
        prepared, self._next = self._next, None
        self.group = prepared.take() if prepared else self._connect(self.generation, rank)
        if rank == 0 and self._output:
            self._output.fence(self.generation.number, rank)
        return self.group

    def _connect(self, generation: Generation, rank: int) -> Group:
        exchanges = self._options.experiment.bitwise or self._context.holdings is not None or is_large(self._context)
        return self._link.connect(generation, rank, self._device, exchanges=exchanges)

    def _drop_next(self) -> None:
        if self._next:
            self._next.close()
        self._next = None

    def _hand_over_shards(self, group: Group, holdings: Holdings) -> None:
        """Collective. Or two that leave together could be the holders of one part."""
        newest = self._link.generation
        leaves = self._link.stopping or (newest is not None and self._link.rank_in(newest) is None)
        leaving = group.gather(torch.tensor([leaves])).flatten().nonzero().flatten().tolist()
        if not 0 < len(leaving) < group.size:
            return
        if holdings.shortage(group, leaving):
            self.save_together(group)
        else:
            holdings.make_second_copies(group, leaving)

    def _await_room(self, group: Group, shortage: str) -> None:
        """With no state: what the group has is saved, and a larger one will load it."""
        if not self._link.elastic:
            raise Refusal(f"{shortage} Use more workers, or sharding Full.")
        if self._state.is_current:
            self.save_together(group)
        self._state.is_current = False
        self.close_group()
        self.lifecycle.enter(State.WAITING)
        if self.generation and self.generation.halt:
            self.leave()
        if self.rank == 0:
            self._reporter.warn("StateDoesNotFit", f"{shortage} The job waits for more workers.")
        self.lifecycle.enter(State.HOLDING)
        self._link.update(Report(phase="holding", holds_state=False, does_not_fit=shortage))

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
            if self._link.report.preloading:  # the members go on without it for now
                self.generation, self.rank, self.lifecycle = None, None, Lifecycle()
                self._link.update(Report(phase="ready", generation=0, preloading=False))
            elif self.generation:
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
        holdings = self._context.holdings
        is_whole = holdings.has_all and not self._state.is_being_updated if holdings else not self._options.sharding
        is_sound = is_whole and self._state.is_current and self._leveller.is_proven
        if self._output and is_sound and self.generation and self.rank is not None:
            if probe:
                self.verifier.probe_for_checkpoint(Group.alone(self._device), alone=True)
            try:
                self._output.rescue(self.generation.number, self.rank, is_wanted)
            except OSError as error:
                self._reporter.warn("CheckpointFailed", f"The checkpoint of step {self._state.step} failed: {error}.")
