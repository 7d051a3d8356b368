"""All that a new group does before it can train: its workers meet, come to one state, and prove themselves."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from steadystep.contract.messages import Generation, Report
from steadystep.training.base.device import describe_hardware
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Tally
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.fingerprint import Fingerprint
from steadystep.training.elastic.preloading import Preload
from steadystep.training.elastic.starting import StartingPoint
from steadystep.training.elastic.state_sync import Meeting, WorkerSummary, meet, sync_state
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.elastic.verifier import Verifier
from steadystep.training.link import trackers
from steadystep.training.link.reporter import Reporter
from steadystep.training.sharding.holdings import Holdings
from steadystep.training.sharding.placement import Host
from steadystep.training.sharding.update import share_weights
from steadystep.training.storage.output import OutputFolder


class Levelled(NamedTuple):
    missed: Tally | None = None  # of a step that this worker still has to apply
    is_done: bool = True  # if not, all level again once that step's body has run
    shortage: str | None = None  # of memory, for which the group cannot train


class Leveller:
    def __init__(
        self, context: RunContext, reporter: Reporter, output: OutputFolder | None, verifier: Verifier, *, rewinds: bool
    ) -> None:
        """It `rewinds` unless the loop cannot be put back to an earlier step, as a framework's cannot."""
        self._context, self._options, self._state = context, context.options, context.state
        self._reporter, self._link, self._output, self._verifier = reporter, reporter.link, output, verifier
        self._fingerprint, self._hardware = Fingerprint(context), describe_hardware(context.device)
        self.starting_point = StartingPoint(context, output, verifier)
        self.rewinds, self.is_proven = rewinds, False
        self.goes_back_to: int | None = None
        self._unproven: Meeting | None = None
        self._is_preloaded = False

    def level(
        self, group: Group, generation: Generation, tally: Tally | None, step: StepTransaction | None
    ) -> Levelled:
        """Collective. `tally` is that of the last step applied, and `step` the newest begun."""
        state, holdings = self._state, self._context.holdings
        meeting = self._meet_once_preloaded(group, tally, step)
        had_step, shortage = meeting.ahead.step, None
        if holdings:
            holders = {*meeting.level, *meeting.one_behind}
            held = [one.held if rank in holders else () for rank, one in enumerate(meeting.summaries)]
            if not holdings.meet(held, _hosts(generation, group.size)):
                meeting = meeting if had_step is None else meeting.going_back(had_step)
            elif meeting.one_behind or any(meeting.summaries[rank].decision for rank in meeting.level):
                return self._finish_step(group, meeting, holdings, step)
            shortage = holdings.shortage(group, source=meeting.source)
        is_loaded = meeting.ahead.step is None
        state.is_current &= not is_loaded
        if shortage and is_loaded:
            return Levelled(shortage=shortage)
        if holdings and group.rank in meeting.receivers:
            holdings.keep(())
        sync_state(group, meeting, state, self.starting_point.load)
        self.goes_back_to, self._is_preloaded = None, False
        if is_loaded and self._options.sharding:
            self._take_up_shards(group)
        if holdings and not shortage:
            (holdings.make_second_copies if state.step else holdings.share_out)(group)
        if is_loaded and had_step is not None and had_step > state.step and group.rank == 0:
            self._tell_of_lost_holders(had_step)
        self._begin(group, meeting)
        return Levelled(meeting.ahead.tally if group.rank in meeting.one_behind else None, shortage=shortage)

    def meet_to_preload(self, group: Group) -> tuple[list[int], list[int]] | None:
        """Collective, in the next group. On a member that trains on in its old one."""
        return meet(group, self._summary(group, trains_on=True), self._fingerprint).preloading_roles()

    def prove(self, group: Group) -> None:
        """Collective. Does nothing if that has been done since the group was levelled."""
        meeting, self._unproven = self._unproven, None
        if meeting:
            loaded, went_back = meeting.ahead.step is None, meeting.goes_back_to is not None
            preloaded = all(meeting.summaries[rank].preloaded for rank in meeting.unproven)
            try:
                self._verifier.prove(
                    group, meeting.source, meeting.unproven, loaded=loaded, went_back=went_back, preloaded=preloaded
                )
            finally:
                can_differ = self.rewinds and self._options.enforces and (self._link.elastic or group.size > 1)
                if loaded and group.rank == 0 and can_differ:
                    self.starting_point.keep_first_state()
        self.is_proven = True

    def _meet_once_preloaded(self, group: Group, tally: Tally | None, step: StepTransaction | None) -> Meeting:
        preload = None
        while True:
            meeting = meet(group, self._summary(group, tally, step), self._fingerprint)
            if not any(one.trains_on for one in meeting.summaries):
                return meeting
            if roles := meeting.preloading_roles():
                self._link.update(Report(preloading=True))
                preload, self._is_preloaded = preload or Preload(self._context, group), True
                preload.follow(*roles)

    def _summary(
        self, group: Group, tally: Tally | None = None, step: StepTransaction | None = None, *, trains_on: bool = False
    ) -> WorkerSummary:
        state, holdings = self._state, self._context.holdings
        return WorkerSummary(
            fingerprint=self._fingerprint.digest,
            hardware=self._hardware,
            step=state.step if state.is_current else None,
            tally=tally,
            holds_gradient=step is not None and step.holds_gradient,
            concluding=state.concluding,
            left_loop=state.left_loop,
            proven=self.is_proven,
            repeatable=state.findings.repeatable,
            mixed_hardware=self._verifier.digests.mixed_hardware,
            goes_back_to=self.goes_back_to,
            invitation=group.invite(),
            trains_on=trains_on,
            preloaded=self._is_preloaded,
            held=tuple(holdings.own) if holdings else (),
            decision=step.update.decision if step and step.update and state.is_being_updated else None,
        )

    def _finish_step(
        self, group: Group, meeting: Meeting, holdings: Holdings, step: StepTransaction | None
    ) -> Levelled:
        """Under `Optimizer`, a step that was decided. Nothing may move until all that made it have run its body."""
        missed = meeting.ahead.tally if group.rank in meeting.one_behind else None
        if not meeting.one_behind:
            decision = next(filter(None, (meeting.summaries[rank].decision for rank in meeting.level)))
            if step and step.update and group.rank in meeting.level:
                step.update.finish(group, decision)
                missed = step.tally
            else:
                self._state.is_as_built = self._state.is_current = False
                share_weights(group, holdings, decision.updated)
        if group.rank == 0 and self._state.is_current and self._output:
            self._output.open_log()
        return Levelled(missed, is_done=False)

    def _take_up_shards(self, group: Group) -> None:
        """The main worker has chosen a checkpoint, or has the state as the script built it."""
        holdings = self._context.holdings
        path = group.gather_bytes(self._state.loaded_from.encode())[0].decode()
        if path and self._output:
            self._output.read_shards(path, group.rank)
        elif holdings:
            holdings.begin_with(group.rank, holder=0)

    def _begin(self, group: Group, meeting: Meeting) -> None:
        state, is_loaded = self._state, meeting.ahead.step is None
        state.findings.repeatable &= all(one.repeatable for one in meeting.summaries)
        self._note_hardware(meeting.summaries, meeting.ahead.hardware, group.rank)
        if group.rank == 0:  # before the proof, which may break the group
            if self._output:
                self._output.open_log(resumed=is_loaded)
            if meeting.summaries[0].step is None:
                self._reporter.resumed(state.step, group.size)
        self.is_proven |= not self.rewinds or (is_loaded and group.rank == meeting.source)
        is_over = state.concluding if is_loaded else meeting.ahead.concluding
        self._unproven = None if is_over else meeting
        if self.rewinds:
            self.prove(group)
        self._check_storage_is_shared(group)
        trackers.take_seat(state.step, "" if group.rank else state.run_id)

    def _tell_of_lost_holders(self, had_step: int) -> None:
        where = f"its checkpoint of step {self._state.step}" if self._state.step else "its start"
        self._reporter.warn(
            "BothHoldersLost",
            f"Both holders of a part of the optimizer's state were lost after step {had_step}. "
            f"The job goes back to {where}.",
        )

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

    def _note_hardware(self, summaries: Sequence[WorkerSummary], expected: str, rank: int) -> None:
        others = {one.hardware for one in summaries} - {expected}
        self._verifier.digests.mixed_hardware = bool(others) or any(one.mixed_hardware for one in summaries)
        if others and rank == 0 and self._options.experiment.bitwise:
            self._reporter.warn_once(
                "HardwareDiffers",
                f"A worker has other hardware ({min(others)}) than the job began on ({expected}). "
                "The weights may no longer be the same bit for bit at every size.",
            )


def _hosts(generation: Generation, size: int) -> list[Host]:
    """Where nodes are not known, as under torchrun, each replica counts as one."""
    nodes, workers = [seat.node for seat in generation.seats], int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    replicas = [rank // workers for rank in range(size)]
    return [Host(one if not nodes or None in nodes else nodes[one] or 0, one) for one in replicas]
