"""The library's own training loop."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from steadystep.contract import env
from steadystep.contract.messages import Report
from steadystep.contract.steplog import StepRecord
from steadystep.training.base.errors import Fenced, GroupBroken
from steadystep.training.data.loading import Loader
from steadystep.training.elastic.context import LoopContext
from steadystep.training.elastic.transaction import StepTransaction
from steadystep.training.elastic.watchdog import Watchdog
from steadystep.training.elastic.worker import Worker
from steadystep.training.link.base import Link
from steadystep.training.link.reporter import Reporter
from steadystep.training.loop.evaluation import MetricFunction, evaluate
from steadystep.training.loop.executor import LossFunction, StepExecutor
from steadystep.training.loop.exits import LoopExit


class Loop:
    def __init__(
        self, context: LoopContext, loss_fn: LossFunction, encode: LossFunction | None, loader: Loader, link: Link
    ) -> None:
        self._context = context
        self._reporter = Reporter(link, context.timeline)
        self._executor = StepExecutor(context, loss_fn, encode, loader, self._reporter)
        self._worker = Worker(context, self._reporter, context.device, self._executor.prober())
        self._worker.membership.undo_step = self._executor.restore_buffers
        self._is_full = context.options.sharding == "Full"
        if self._is_full:
            Watchdog(link, self._worker.membership, context.device, saves=False)
        self.exit = LoopExit(self._worker, link)
        self._advised = False
        self._evaluated: set[str] = set()  # the names of what `evaluate` has returned
        context.plateau.before_training()
        self._executor.warm_up(int(os.environ.get(env.WORLD_SIZE) or os.environ.get("WORLD_SIZE", "1")))
        if not link.relaunches:  # there, the standby has said so before the launch
            if link.elastic:
                context.state.frozen.find()  # their digests take time, and the job would wait for that
            if link.elastic and context.options.verifies:
                self._worker.membership.verifier.warm_up()
            link.update(Report(phase="ready"))

    @property
    def is_main(self) -> bool:
        return self._worker.is_main

    def steps(self) -> Iterator[StepRecord]:
        """Yields each finished step, and ends when the run is complete. A worker that leaves exits in here."""
        plateau = self._context.plateau
        while step := self._next_voted_step():
            record = self._executor.apply(step, functools.partial(self._worker.membership.preload_joiners, step.tally))
            self._worker.record(step, record)
            if self.is_main:
                self._advise()
            plateau.before_body()
            yield record
            plateau.after_body(self._warn_once)
            if self._evaluated:
                self._check_for_best()
            self._worker.after_body(step)
        self._check_for_best()

    def stop(self) -> None:
        self._context.state.concluding = True

    def evaluate(self, dataset: Any, metric_fn: MetricFunction) -> dict[str, float]:
        results = self._evaluate(dataset, metric_fn)
        self._evaluated.update(results)
        self._worker.record_evaluation(results, in_loop=not self.exit.has_left)
        return results

    def record_late_evaluation(self, results: Mapping[str, float]) -> None:
        """One from below the loop."""
        self._worker.record_evaluation(results, in_loop=False)

    def close(self) -> None:
        if not self.exit.awaits_peers:
            self._worker.close()

    def _evaluate(self, dataset: Any, metric_fn: MetricFunction) -> dict[str, float]:
        limit = self._executor.planner.job_limit or self._context.options.experiment.global_batch_size
        membership, step = self._worker.membership, self._worker.step
        if membership.group and not (step and step.late) and not self.exit.has_left:
            try:
                return evaluate(self._context, dataset, metric_fn, limit, membership.group)
            except GroupBroken as fault:
                # With no agent that would save and stop in the middle of the body. The next step finds the fault again.
                if self._is_full:
                    raise
                if self._reporter.link.elastic:
                    membership.lose_group(fault)
        # Groups form only between steps. Alone, a worker reaches the same result, more slowly.
        return evaluate(self._context, dataset, metric_fn, limit, None)

    def _next_voted_step(self) -> StepTransaction | None:
        planner = self._executor.planner
        while step := self._worker.next_step():
            generation = self._worker.generation
            planner.job_limit = generation.max_micro_batch_size or planner.job_limit
            try:
                if step.late:
                    return step
                self._worker.membership.prove()
                self._executor.compute(step, generation.nodes, self._worker.membership.watch)
                if not self._worker.must_redo(step):
                    self._executor.update_shards(step, self._worker.membership.watch)
                    return step
            except (GroupBroken, Fenced) as fault:
                self._worker.membership.lose_group(fault)
        return None

    def _check_for_best(self) -> None:
        evaluations = self._context.state.evaluations
        if evaluations.rule and not evaluations.best and evaluations.rule[0] not in self._evaluated:
            found = f"only {', '.join(sorted(self._evaluated)):.300}" if self._evaluated else "nothing"
            self._warn_once(
                "NoBestCheckpoint",
                f"keep_best names {evaluations.rule[0]!r}, but run.evaluate in the loop has returned {found}.",
            )

    def _warn_once(self, reason: str, message: str) -> None:
        if self.is_main:
            self._reporter.warn_once(reason, message)

    def _advise(self) -> None:
        """Said once for the job, not once for each worker."""
        if self._advised or not self._worker.membership.starting_point.is_used:
            return
        self._advised, options = True, self._context.options
        if options.overridden:
            self._reporter.warn("SettingsOverridden", f"The job's settings win over {', '.join(options.overridden)}.")
        if not options.output_dir:
            self._reporter.warn("NoOutput", "No output_dir is set, so no log, checkpoint or model is saved.")
        causes = ["BatchNorm"] if self._executor.planner.has_batch_norm else []
        causes += ["dropout or other randomness"] if self._executor.drew_random_numbers else []
        if causes and not options.experiment.bitwise:
            self._reporter.warn(
                "DependsOnSplit",
                f"The model uses {' and '.join(causes)}, so its result depends on how a step is split between workers. "
                "For the same weights at any size, set reproducibility to Bitwise.",
            )
