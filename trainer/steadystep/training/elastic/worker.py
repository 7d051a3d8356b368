"""What happens between steps, whoever computes them: forming, logging, saving, pausing and finishing."""

from collections.abc import Callable, Mapping
from typing import NoReturn

import torch

from steadystep.contract.goodput.steptime import Placement
from steadystep.contract.messages import MAX_TEXT, Generation, Report
from steadystep.contract.steplog import StepRecord
from steadystep.training.base.errors import Fenced, GroupBroken, LeftAlone, Refusal
from steadystep.training.checks.hangs import Stage
from steadystep.training.checks.probe import Prober
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.comm.vote import Readiness, Tally
from steadystep.training.data.streams.timeline import StreamTimeline
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.membership import Membership
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.link import trackers
from steadystep.training.link.reporter import Reporter
from steadystep.training.sharding.fsdp import check_optimizer_state
from steadystep.training.storage.output import OutputFolder

_MOST_NON_FINITE_STEPS = 10


class Worker:
    """For each step: `next_step`, `record` after its commit, and `after_body`. A worker that leaves exits in here."""

    def __init__(self, context: RunContext, reporter: Reporter, device: torch.device, prober: Prober) -> None:
        """`device` is that of the tensors which the group will carry."""
        self._context, self._state, self._timeline = context, context.state, context.timeline
        self._reporter, self._link = reporter, reporter.link
        folder = context.options.output_dir
        self._output = (
            OutputFolder(folder, context.options, context.state, context.holdings, reporter) if folder else None
        )
        self.membership = Membership(context, reporter, self._output, device, prober)
        self._tried: int | None = None  # the step that was not finite at its first try
        self._tally: Tally | None = None  # of the last step applied
        self.step: StepTransaction | None = None  # the newest that was begun
        self._saved_best: tuple[Group, int] | None = None
        trackers.begin_run()

    @property
    def is_main(self) -> bool:
        return self.membership.rank == 0

    @property
    def generation(self) -> Generation:
        assert self.membership.generation is not None
        return self.membership.generation

    @property
    def has_stopped(self) -> bool:
        """Whether the script has said that the run is complete."""
        return self._state.concluding

    def next_step(self) -> StepTransaction | None:
        """Carry on through any number of generations. None at the run's end.

        A step that peers have applied already comes back with its tally, and needs only its update.
        """
        membership, step = self.membership, self.step
        while True:
            try:
                group, generation = membership.formed_group, membership.generation
                if group is None or generation is None:
                    missed = membership.join(self._tally, step)
                    if step and missed:
                        step.tally, step.late = missed, True
                        return step
                elif self._state.left_loop:
                    self._follow_out_of_the_loop()
                elif self._state.concluding or self._state.step >= self._timeline.total_steps:
                    if self._finish(group):
                        return None
                elif self._holds_unsaved_best(group):
                    if membership.verify(group):
                        membership.save_together(group)
                        self._saved_best = group, self._state.step
                elif generation.halt:
                    if membership.verify(group):
                        membership.part(save=True)
                        membership.leave()
                elif generation.hold_after is not None and self._state.step >= generation.hold_after:
                    if membership.verify(group):
                        membership.hold()
                elif (streams := self._context.streams) and not streams.is_shared(self._state.step + 1, group):
                    self._share_samples(streams, group)  # which may find that there are no more
                else:
                    self.step = self._begin_step(group)
                    return self.step
            except (GroupBroken, Fenced) as fault:
                membership.lose_group(fault)

    def must_redo(self, step: StepTransaction, *, can_redo: bool = True) -> bool:
        """Collective, after the vote. If so, drop the step and ask for the next. Raises GroupBroken or Fenced."""
        tally = step.tally
        if not tally.states_agree and not self.membership.verify(step.group, between_steps=False):
            return True
        if can_redo and not tally.redo and step.skipped == "non-finite" and not tally.second_try:
            self._tried = step.number
            return True
        return tally.redo

    def record(self, step: StepTransaction, record: StepRecord) -> None:
        self._tally = tally = step.tally
        state, self._tried = self._state, None
        trackers.begin_body(record.step)
        if self._context.options.sharding == "Full":
            check_optimizer_state(state.optimizer)
        state.recent_lines.append((record.step, record.to_line()))
        placement = Placement(tally.world_size, self.generation.nodes)
        state.step_timer.step_finished(tally, self.generation.number, placement)
        self.membership.watch.step_finished(max(tally.seconds), step.group)
        skipped = record.skipped == "non-finite"
        state.findings.non_finite_steps += skipped
        state.findings.non_finite_in_a_row = state.findings.non_finite_in_a_row + 1 if skipped else 0
        if self.is_main:
            self._reporter.progressed(
                record,
                tally,
                state.step_timer.model,
                placement,
                state.findings.non_finite_steps,
                state.evaluations.newest,
            )
            self._reporter.finiteness(record, tally)
        self._reporter.step_finished(record, self.generation, is_main=self.is_main)
        if self.is_main and self._output:
            try:
                self._output.write_log()
            except Fenced as fault:
                self.membership.lose_group(fault)
        if state.findings.non_finite_in_a_row >= _MOST_NON_FINITE_STEPS:
            raise Refusal(
                f"{_MOST_NON_FINITE_STEPS} steps in a row, up to step {record.step}, had a loss or a gradient that is "
                "not finite. None of them was applied, and the checkpoints are kept. Look at the samples that the "
                "warnings name, or lower the learning rate."
            )

    def record_evaluation(self, results: Mapping[str, float], *, in_loop: bool) -> None:
        """Only in the loop do all workers make it."""
        self._state.evaluations.add(self._state.step, results, may_be_best=in_loop and self._output is not None)
        if self.is_main:
            self._reporter.evaluated(self._state.evaluations.newest)
            if self._output:
                self._output.log_evaluations(at_once=not in_loop)

    def after_body(self, step: StepTransaction) -> None:
        membership, tally = self.membership, step.tally
        trackers.end_body()
        self._reporter.body_finished()
        if self._state.step >= self._timeline.total_steps or self._state.concluding:
            return
        self._state.structure.check()
        stop = tally.stopping and not step.late
        is_preparing = tally.readiness in (Readiness.WAITING, Readiness.SENDING)
        parts = stop or (tally.generation > self.generation.number and not is_preparing)
        try:
            # A late worker's peers are past this point.
            if (group := membership.group) and not step.late:
                # One stop is often the first of many, so it is worth a checkpoint even if the others stay.
                saves = stop or tally.saves
                # What a leaver did wrong would be in everyone's weights, with nobody left to differ.
                if saves or (parts and (tally.shrinks or self._link.relaunches)):
                    saves &= membership.verify(group)
                if saves:
                    self._save_as_it_trains(group)
            if membership.group and parts:
                membership.part()
        except (GroupBroken, Fenced) as fault:
            membership.lose_group(fault)
        if stop and (self._link.stopping or not self._link.elastic):
            membership.leave()

    def leave_loop(self, all_have_left: Callable[[], object] = lambda: None) -> tuple[tuple[str, str], ...]:
        """Save the checkpoint and the model, if all workers have left the loop here. Raises LeftAlone if not.

        Returns the renames that complete the run. Whether they are made depends on how the script ends.
        """
        membership, self._state.left_loop = self.membership, True
        while True:
            try:
                if (group := membership.formed_group) is None:
                    membership.join(self._tally, None)
                    if self._state.left_loop:
                        continue
                    raise LeftAlone("The job went back to its last verified state while this worker left the loop.")
                declare(group, Action.LEAVE, self._state.step)
                all_have_left()
                membership.verify(group)
                self._prepare_last_checkpoint(group)
                renames = self._output.prepare_completion() if self.is_main and self._output else ()
                declare(group, Action.LEAVE, self._state.step)  # nobody goes on before the model is saved
                return renames
            except (GroupBroken, Fenced) as fault:
                if isinstance(fault, LeftAlone) or not self._state.is_current:
                    membership.close_group()
                    raise
                membership.lose_group(fault)

    def withdraw_model(self) -> None:
        """The one of `leave_loop`: the script has come back into the loop, or has failed."""
        self._state.left_loop = False
        if self.is_main and self._output:
            self._output.withdraw_model()

    def close(self) -> None:
        self.membership.close()
        if self._output:
            self._output.close()

    def _holds_unsaved_best(self, group: Group) -> bool:
        """In a new group it may be unsaved again: the main worker may have been lost while it wrote."""
        best = self._state.evaluations.best
        return best is not None and best.step == self._state.step and self._saved_best != (group, best.step)

    def _share_samples(self, streams: StreamTimeline, group: Group) -> None:
        number, watch = self._state.step + 1, self.membership.watch
        with watch.during(Stage.AWAITING_BODIES, number, group):
            declare(group, Action.STEP, self._state.step)
        with watch.during(Stage.COMPUTING if self.is_main else Stage.AWAITING_GRADIENTS, number, group):
            streams.share(number, group, self._warn_of_data)

    def _warn_of_data(self, reason: str, message: str) -> None:
        self._reporter.warn(reason, message)
        if reason == "ShardChanged":
            self._link.update(Report(resume_differs=message[:MAX_TEXT]))

    def _begin_step(self, group: Group) -> StepTransaction:
        number, verifier = self._state.step + 1, self.membership.verifier
        return StepTransaction(
            self._context,
            self._link,
            group,
            verifier.digests if verifier.compares_in(group) else None,
            self.membership.prepare_next,
            saves=self.is_main and self._output is not None and self._output.checkpointer.is_due(number),
            second_try=self._tried == number,
        )

    def _save_as_it_trains(self, group: Group) -> None:
        if self._output:
            self.membership.verifier.probe_for_checkpoint(group)
            if self._output.checkpointer.is_enabled:
                self.membership.starting_point.forget_first_state()
            if self._state.is_sharded:
                self._output.checkpointer.save_shards(group, insists=False)
            elif self.is_main:
                self._output.checkpointer.save_in_background()

    def _prepare_last_checkpoint(self, group: Group) -> None:
        """It can be resumed too, since a run can be extended."""
        self.membership.verifier.probe_for_checkpoint(group)
        if self._output:
            self._output.checkpointer.save_shards(group)

    def _follow_out_of_the_loop(self) -> NoReturn:
        """As a joiner of workers that have all left. It runs nothing below the loop, since they may have failed."""
        renames = self.leave_loop()
        self.membership.finish()
        self._link.update(Report(renames_on_success=renames))
        raise SystemExit(0)

    def _finish(self, group: Group) -> bool:
        """False if the job has had to go back."""
        self._state.concluding = True
        try:
            declare(group, Action.FINISH, self._state.step)
            if not self.membership.verify(group):
                return False
            if self._output:
                self._prepare_last_checkpoint(group)
            if self.is_main and self._output and not self._output.is_complete():
                self._output.complete()
            declare(group, Action.FINISH, self._state.step)  # nobody goes on before the model is saved
        except GroupBroken:
            if not (self._output and self._output.is_complete()):
                raise
        self.membership.finish()
        return True
