"""An optimizer's learning rate in a framework's loop: who moves it, and what it should be."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import LearningRate
from steadystep.training.base.errors import Refusal
from steadystep.training.optim.update import (
    SchedulerFactory,
    build_scheduler,
    learning_rate,
    step_scheduler,
)

_LENGTHS = ("T_max", "total_steps", "total_iters")  # as torch's schedulers call it


def follows_a_metric(scheduler: object) -> bool:
    """As ReduceLROnPlateau does, and its like in Transformers."""
    return hasattr(scheduler, "patience")


def refuse_plateau(what: str) -> NoReturn:
    raise Refusal(f"The job sets spec.learningRate, which would override {what}. Remove one of them.")


class SchedulerTracker:
    """Counts a step's updates and scheduler steps. Moves the job's schedule if the script has none."""

    def __init__(
        self,
        optimizer: Optimizer,
        settings: LearningRate | None,
        total_steps: int,
        factory: SchedulerFactory | None = None,
        stepwise: Sequence[Any] = (),
        others: Sequence[Any] = (),
    ) -> None:
        """The framework moves the `stepwise` schedulers with each step, and the `others` when it sees fit.

        Where there are such, they rule, and `settings` is only what they are checked against.
        """
        self.optimizer = optimizer
        self._plan = Schedule(settings, total_steps) if settings else None
        self._theirs = [*stepwise, *others]
        self._counted = [one for one in stepwise if hasattr(one, "last_epoch") and not follows_a_metric(one)]
        self.off_step = [  # the names of those that move with an epoch or a metric
            f"scheduler {n}" for n, one in enumerate(self._theirs, start=1) if one in others or follows_a_metric(one)
        ]
        self.follows_a_metric = any(map(follows_a_metric, self._theirs))
        self.has_unknown_scheduler = "initial_lr" in optimizer.param_groups[0] and not self._theirs
        self._ours = build_scheduler(optimizer, factory, None if self._theirs else settings, total_steps)
        self.updates = 0  # of the optimizer, in this step
        self.other_optimizer: str | None = None
        optimizer.register_step_post_hook(self._count_update)
        self._watching_all = register_optimizer_step_post_hook(self._note_other)

    @property
    def stateful_parts(self) -> dict[str, Any]:
        schedulers = [*self._theirs, self._ours] if self._ours else self._theirs
        return {"optimizer": self.optimizer, **{f"scheduler {n}": one for n, one in enumerate(schedulers, start=1)}}

    @property
    def scheduler_steps(self) -> int | None:
        """In this step, of the framework's scheduler."""
        return self._counted[0].last_epoch - self._position if self._counted else None

    @property
    def scheduler_length(self) -> int | None:
        lengths = (getattr(one, name, None) for one in self._counted for name in _LENGTHS)
        return next(filter(None, lengths), None)

    @property
    def overridden_rate(self) -> float | None:
        """What the script has set in this step, and the job's schedule is about to replace."""
        rate = learning_rate(self.optimizer)
        return rate if self._plan and self._ours and rate != self._first_rate else None

    def begin(self, step: int) -> None:
        self.updates = 0
        self._position: int = self._counted[0].last_epoch if self._counted else 0
        self._first_rate = learning_rate(self.optimizer)
        left_by_ours = self._first_rate if self._ours else None
        self.planned = self._plan.rate_after(step - 1) if self._plan else left_by_ours

    def advance(self) -> None:
        if self._ours:
            step_scheduler(self._ours)

    def close(self) -> None:
        self._watching_all.remove()

    def _note_other(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is not self.optimizer and not self.other_optimizer:
            ours, theirs = (
                {id(p) for group in one.param_groups for p in group["params"]} for one in (self.optimizer, optimizer)
            )
            self.other_optimizer = None if theirs <= ours else type(optimizer).__name__  # ours may wrap it

    def _count_update(self, *_: object) -> None:
        self.updates += 1
