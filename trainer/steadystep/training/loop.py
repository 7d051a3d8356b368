"""The training loop: steps, and what happens between them."""

import os
from collections.abc import Iterator
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from steadystep.contract import env
from steadystep.contract.messages import Generation
from steadystep.contract.steplog import StepRecord
from steadystep.training.errors import Fenced, GroupBroken
from steadystep.training.evaluation import MetricFunction, evaluate
from steadystep.training.group import Group
from steadystep.training.link import Link
from steadystep.training.loading import Loader
from steadystep.training.membership import Membership
from steadystep.training.recipe import Recipe
from steadystep.training.reporting import Reporter
from steadystep.training.stepping import LossFunction, Stepper
from steadystep.training.storage.output import Output
from steadystep.training.vote import Action, Intent, Tally


class Loop:
    def __init__(self, recipe: Recipe, loss_fn: LossFunction, loader: Loader, link: Link) -> None:
        self._recipe, self._state, self._link = recipe, recipe.state, link
        self._reporter = Reporter(link, recipe.timeline)
        folder = recipe.options.output_dir
        self._output = Output(folder, recipe.options, recipe.state, self._reporter) if folder else None
        self._stepper = Stepper(recipe, loss_fn, loader, self._reporter)
        self._membership = Membership(recipe, self._reporter, self._output)
        self._tally: Tally | None = None  # of the last step applied
        self._catching_up = False  # the peers have already been through this step's body
        self._advised = False
        self._stepper.warm_up(int(os.environ.get(env.WORLD_SIZE) or os.environ.get("WORLD_SIZE", "1")))
        link.update(phase="ready")

    @property
    def is_main(self) -> bool:
        return self._membership.rank == 0

    def steps(self) -> Iterator[StepRecord]:
        """Yields each finished step, and ends when the run is complete. A worker that leaves exits in here."""
        while tally := self._next_tally():
            yield self._apply(tally)
            self._after_body(tally)

    def conclude(self) -> None:
        """Complete the run at the step that it has reached."""
        self._membership.concluding = True
        self._next_tally()

    def evaluate(self, dataset: Any, metric_fn: MetricFunction) -> dict[str, float]:
        limit = self._stepper.job_limit or self._recipe.options.experiment.global_batch_size
        if self._membership.group and not self._catching_up:
            try:
                return evaluate(self._recipe, dataset, metric_fn, limit, self._membership.group)
            except GroupBroken as fault:
                self._membership.drop_group(fault)
        # Groups form only between steps. Alone, a worker reaches the same result, more slowly.
        return evaluate(self._recipe, dataset, metric_fn, limit, None)

    def close(self) -> None:
        self._membership.drop_group()
        if self._output:
            self._output.close()

    def _next_tally(self) -> Tally | None:
        """Carry on, through any number of generations, until a step is decided or the run is complete."""
        membership = self._membership
        while True:
            try:
                group, generation = membership.group, membership.generation
                if group is None or generation is None:
                    if missed := self._join():
                        return missed
                elif membership.concluding or self._state.step >= self._recipe.timeline.total_steps:
                    self._finish(group)
                    return None
                elif generation.halt:
                    self._halt(group)
                elif generation.hold_after is not None and self._state.step >= generation.hold_after:
                    membership.hold()
                elif not (tally := self._stepper.compute(group)).redo:
                    return tally
            except (GroupBroken, Fenced) as fault:
                membership.drop_group(fault)

    def _join(self) -> Tally | None:
        missed = self._membership.join(self._tally, self._stepper.holds_gradient)
        if self._generation.max_micro_batch_size:
            self._stepper.job_limit = self._generation.max_micro_batch_size
        self._catching_up = missed is not None
        return missed

    def _apply(self, tally: Tally) -> StepRecord:
        record = self._stepper.apply(tally)
        self._tally = tally
        self._state.recent_lines.append((record.step, record.to_line()))
        self._reporter.step_finished(record, tally, self._generation, is_main=self.is_main)
        if self.is_main:
            self._advise()
            try:
                if self._output:
                    self._output.write_log()
            except Fenced as fault:
                self._membership.drop_group(fault)
        return record

    def _after_body(self, tally: Tally) -> None:
        membership, caught_up = self._membership, self._catching_up
        self._catching_up = False
        if self._state.step >= self._recipe.timeline.total_steps:
            return
        stop = tally.stopping and not caught_up
        # One stop is often the first of many, so it is worth a checkpoint even if the others stay.
        if self.is_main and self._output and (stop or self._output.checkpoint_is_due()):
            self._output.save_in_background()
        if stop and (self._link.stopping or not self._link.elastic):
            membership.leave()
        if membership.group and (stop or tally.generation > self._generation.number):
            membership.drop_group()

    def _finish(self, group: Group) -> None:
        self._membership.concluding = True
        try:
            Intent(group, Action.FINISH, self._state.step).check()
            if self.is_main and self._output and not self._output.is_complete():
                self._output.complete()
            Intent(group, Action.FINISH, self._state.step).check()  # nobody goes on before the model is saved
        except GroupBroken:
            if not (self._output and self._output.is_complete()):
                raise
        self._link.update(phase="finished")

    def _halt(self, group: Group) -> None:
        if self.is_main and self._output:
            self._output.save()
        Intent(group, Action.HALT, self._state.step).check()  # the others hold the state until it is on storage
        self._membership.leave()

    def _advise(self) -> None:
        """Said once for the job, not once for each worker."""
        if self._advised or not self._membership.started_the_run:
            return
        self._advised, options = True, self._recipe.options
        if options.overridden:
            self._reporter.warn("SettingsOverridden", f"The job's settings win over {', '.join(options.overridden)}.")
        if not options.output_dir:
            self._reporter.warn("NoOutput", "No output_dir is set, so no log, checkpoint or model is saved.")
        layers = self._recipe.model.modules()
        causes = ["BatchNorm"] if any(isinstance(layer, _BatchNorm) and layer.training for layer in layers) else []
        causes += ["dropout or other randomness"] if self._stepper.drew_random_numbers else []
        if causes and not options.experiment.bitwise:
            self._reporter.warn(
                "DependsOnSplit",
                f"The model uses {' and '.join(causes)}, so its result depends on how a step is split between workers. "
                "For the same weights at any size, set reproducibility to Bitwise.",
            )

    @property
    def _generation(self) -> Generation:
        assert self._membership.generation is not None
        return self._membership.generation
