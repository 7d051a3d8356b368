"""What happens between steps, whoever computes them: forming, logging, saving, pausing and finishing."""

import torch

from steadystep.contract.goodput.steptime import Placement
from steadystep.contract.messages import Generation
from steadystep.contract.steplog import StepRecord
from steadystep.training.base.errors import Fenced, GroupBroken, Refusal
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Action, Intent, Tally
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.membership import Membership
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.link.reporter import Reporter
from steadystep.training.storage.output import OutputFolder


class Worker:
    """For each step: `next_step`, `record` after its commit, and `after_body`. A worker that leaves exits in here."""

    def __init__(self, context: RunContext, reporter: Reporter, device: torch.device) -> None:
        """`device` is that of the tensors which the group will carry."""
        self._context, self._state, self._timeline = context, context.state, context.timeline
        self._reporter, self._link = reporter, reporter.link
        folder = context.options.output_dir
        self._output = OutputFolder(folder, context.options, context.state, reporter) if folder else None
        self.membership = Membership(context, reporter, self._output, device)
        self._group_sizes = context.state.group_sizes
        self._tally: Tally | None = None  # of the last step applied
        self.step: StepTransaction | None = None  # the newest that was begun

    @property
    def is_main(self) -> bool:
        return self.membership.rank == 0

    @property
    def generation(self) -> Generation:
        assert self.membership.generation is not None
        return self.membership.generation

    def next_step(self) -> StepTransaction | None:
        """Carry on through any number of generations. None at the run's end.

        A step that peers have applied already comes back with its tally, and needs only its update.
        """
        membership, step = self.membership, self.step
        while True:
            try:
                group, generation = membership.group, membership.generation
                if group is None or generation is None:
                    missed = membership.join(self._tally, holds_gradient=step is not None and step.holds_gradient)
                    if step and missed:
                        step.tally, step.late = missed, True
                        return step
                elif self._state.concluding or self._state.step >= self._timeline.total_steps:
                    self._finish(group)
                    return None
                elif generation.halt:
                    membership.part(save=True)
                    membership.leave()
                elif generation.hold_after is not None and self._state.step >= generation.hold_after:
                    membership.hold()
                else:
                    self.step = StepTransaction(self._context, self._link, group)
                    return self.step
            except (GroupBroken, Fenced) as fault:
                membership.lose_group(fault)

    def conclude(self) -> None:
        """Complete the run at the step that it has reached."""
        self._state.concluding = True
        self.next_step()

    def record(self, step: StepTransaction, record: StepRecord) -> None:
        self._tally = tally = step.tally
        self._state.recent_lines.append((record.step, record.to_line()))
        placement = Placement(tally.world_size, self.generation.nodes)
        self._state.step_timer.step_finished(tally, self.generation.number, placement)
        if self.is_main:
            self._reporter.progressed(record, tally, self._state.step_timer.model, placement)
        self._reporter.step_finished(record, self.generation, is_main=self.is_main)
        if self.is_main and self._output:
            try:
                self._output.write_log()
            except Fenced as fault:
                self.membership.lose_group(fault)

    def after_body(self, step: StepTransaction) -> None:
        membership, tally = self.membership, step.tally
        self._reporter.body_finished()
        if self._state.step >= self._timeline.total_steps:
            return
        self._check_optimizer_is_unchanged()
        stop = tally.stopping and not step.late
        # One stop is often the first of many, so it is worth a checkpoint even if the others stay.
        if self.is_main and self._output and (stop or self._output.checkpoint_is_due()):
            self._output.save_in_background()
        if membership.group and (stop or tally.generation > self.generation.number):
            try:
                membership.part()
            except (GroupBroken, Fenced) as fault:
                membership.lose_group(fault)
        if stop and (self._link.stopping or not self._link.elastic):
            membership.leave()

    def close(self) -> None:
        self.membership.close_group()
        if self._output:
            self._output.close()

    def _check_optimizer_is_unchanged(self) -> None:
        if (sizes := self._state.group_sizes) != self._group_sizes:
            raise Refusal(
                f"The optimizer went from groups of {self._group_sizes} parameters to {sizes}, so it would not fit a "
                "worker that joins or resumes. Give it all of them at the start, and unfreeze with requires_grad_."
            )

    def _finish(self, group: Group) -> None:
        self._state.concluding = True
        try:
            Intent(group, Action.FINISH, self._state.step).check()
            if self.is_main and self._output and not self._output.is_complete():
                self._output.complete()
            Intent(group, Action.FINISH, self._state.step).check()  # nobody goes on before the model is saved
        except GroupBroken:
            if not (self._output and self._output.is_complete()):
                raise
        self.membership.finish()
