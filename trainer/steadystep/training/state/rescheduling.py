"""Puts a checkpoint under this script's schedule, when that is another than the one that it was saved under.

A scheduler's saved state holds the old length and rates, so this script's is run up to the step in its place.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from steadystep.training.optim.update import JobSchedule, learning_rate, step_scheduler
from steadystep.training.state.optimizer_settings import settings_of


class Rescheduler:
    def __init__(self, optimizer: torch.optim.Optimizer, parts: Mapping[str, Any], off_step: Collection[str]) -> None:
        """`off_step` names the schedulers that move with something other than the steps."""
        self._optimizer, self.off_step = optimizer, off_step
        self._schedulers = {
            name: part for name, part in parts.items() if name.startswith("scheduler") and name not in off_step
        }
        self._first_groups = self._groups()
        self.first_settings = settings_of(self._first_groups)
        self._first_states = copy.deepcopy({name: one.state_dict() for name, one in self._schedulers.items()})

    @property
    def has_scheduler(self) -> bool:
        return bool(self._schedulers)

    @property
    def follows_the_job(self) -> bool:
        return any(isinstance(one, JobSchedule) for one in self._schedulers.values())

    def rates(self) -> Iterator[float]:
        """Of step 1, 2 and so on. Leaves the schedulers at the step whose rate was taken last."""
        for group, first in zip(self._optimizer.param_groups, copy.deepcopy(self._first_groups), strict=True):
            group.update(first)
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(copy.deepcopy(self._first_states[name]))
        while True:
            yield learning_rate(self._optimizer)
            for scheduler in self._schedulers.values():
                step_scheduler(scheduler)

    def reschedule(self, parts: dict[str, Any], progress: float) -> None:
        """In the parts of a snapshot, which was taken this far into the schedule."""
        rates = self.rates()
        for _ in range(1 if self.follows_the_job or not self._schedulers else int(progress) + 1):
            next(rates)
        for name in [name for name in parts if name.startswith("scheduler") and name not in self.off_step]:
            del parts[name]
        for name, scheduler in self._schedulers.items():
            if isinstance(scheduler, JobSchedule):
                scheduler.move_to(progress)
            parts[name] = copy.deepcopy(scheduler.state_dict())
        stored = parts["optimizer"]["param_groups"]
        if len(stored) == len(self._first_groups):  # or loading will say that it does not fit
            stored[:] = [own | {"params": old["params"]} for old, own in zip(stored, self._groups(), strict=True)]

    def _groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return copy.deepcopy([{key: value for key, value in group.items() if key != "params"} for group in groups])
