"""An adaptive run's choices: the next batch, and the learning rate that goes with it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from steadystep.contract.goodput.adaptive_timeline import AdaptiveTimeline
from steadystep.contract.goodput.batch_size import choose_batch, learning_rate_factor
from steadystep.contract.goodput.steptime import Placement, StepTimeModel
from steadystep.contract.settings import Experiment
from steadystep.contract.steplog import StepRecord
from steadystep.training.comm.vote import Tally
from steadystep.training.optim.gradient_norms import is_adam_like
from steadystep.training.optim.update import set_rates

_STEPS_A_CHOICE = 16
_LARGEST_LEAP = 2  # the model is surest near the sizes that it has seen


class BatchSizeTuner:
    def __init__(self, experiment: Experiment, samples: int, optimizer: torch.optim.Optimizer) -> None:
        assert experiment.adaptive is not None
        self.timeline = AdaptiveTimeline(experiment, samples)
        self._rule = experiment.adaptive.scaling or ("AdamScale" if is_adam_like(optimizer) else "AdaScale")
        self._optimizer = optimizer
        self._rescales_moment = self._rule == "AdamScale" and is_adam_like(optimizer)

    def batch_after(
        self, step: int, noise_scale: float | None, model: StepTimeModel | None, placement: Placement, limit: int | None
    ) -> int:
        timeline = self.timeline
        if noise_scale is None or model is None or step % _STEPS_A_CHOICE:
            return timeline.batch
        limits = replace(timeline.limits, largest_micro=limit)
        best = choose_batch(model, placement, limits, noise_scale, timeline.batch).global_size
        return min(max(best, timeline.batch // _LARGEST_LEAP), timeline.batch * _LARGEST_LEAP)

    @contextlib.contextmanager
    def scaled_optimizer(self, tally: Tally) -> Iterator[None]:
        """For one update. It is put back, since some schedulers work each rate out from the last."""
        groups, factor = self._optimizer.param_groups, self._rate_factor(tally)
        rates = [float(group["lr"]) for group in groups]
        adams = [(group, group["betas"]) for group in groups] if self._rescales_moment else []
        set_rates(self._optimizer, [rate * factor for rate in rates])
        for group, (first, second, *rest) in adams:
            # Or Adam would divide by the noise of a smaller batch for long after, and so learn less than is counted.
            group["betas"] = (first, second ** (factor**2), *rest)
        yield
        set_rates(self._optimizer, rates)
        for group, betas in adams:
            group["betas"] = betas

    def _rate_factor(self, tally: Tally) -> float:
        return learning_rate_factor(self._rule, tally.noise_scale or 0, self.timeline.limits.base, self.timeline.batch)

    def advance(self, record: StepRecord, tally: Tally) -> StepRecord:
        """Count the step, take up the next batch, and return the step's record with what was chosen for it."""
        batch, factor = self.timeline.batch, self._rate_factor(tally)
        self.timeline.advance(tally.noise_scale or 0, tally.next_batch)
        return StepRecord(
            **record.model_dump(by_alias=False, exclude_unset=True),
            progress=self.timeline.progress,
            global_batch_size=batch,
            micro_batch_size=tally.micro_batch_size,
            accumulation_steps=tally.accumulation_steps,
            noise_scale=tally.noise_scale,
            lr_factor=factor,
        )
