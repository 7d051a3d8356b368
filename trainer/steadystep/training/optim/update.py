"""Turns a step's gradient into new weights, and moves the learning rate on."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import LearningRate
from steadystep.training.base.device import ComputeDevice
from steadystep.training.base.dtensors import is_raised_by_dtensor
from steadystep.training.base.errors import Refusal
from steadystep.training.optim.several import members_of

SchedulerFactory = Callable[[Optimizer, int], LRScheduler]

NOTHING_TO_TRAIN = "The loss does not depend on any parameter that the optimizer trains."


class JobSchedule:
    """The job's learningRate, with a torch scheduler's manners. Groups keep their ratio to the first."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        self._optimizer, self._schedule = optimizer, schedule
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        if not rates[0] and any(rates):
            raise Refusal("The first parameter group has a learning rate of 0, so the others have no ratio to it.")
        self._ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        self.move_to(0)

    def step(self) -> None:
        self.move_to(self._steps + 1)

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, float]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.move_to(state["steps"])

    def move_to(self, steps: float) -> None:
        self._steps: float = steps
        set_rates(self._optimizer, [self._schedule.rate_after(steps) * ratio for ratio in self._ratios])


def set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group.get("lr"), torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def build_scheduler(
    optimizer: Optimizer, factory: SchedulerFactory | None, settings: LearningRate | None, total_steps: int
) -> JobSchedule | LRScheduler | None:
    if factory is None:
        return JobSchedule(optimizer, Schedule(settings, total_steps)) if settings else None
    if settings:
        raise Refusal("The job sets spec.learningRate and the script passes a scheduler. Remove one of them.")
    if not callable(factory):
        raise Refusal(
            "scheduler must be a function of (optimizer, total_steps), so that it is built for the run's true length."
        )
    scheduler = factory(optimizer, total_steps)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise Refusal("ReduceLROnPlateau needs a metric. Pass it in `state`, and step it in the loop's body.")
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise Refusal(f"scheduler must return a learning-rate scheduler, not {type(scheduler).__name__}.")
    return scheduler


def build_schedulers(
    optimizer: Optimizer, factory: SchedulerFactory | None, settings: LearningRate | None, total_steps: int
) -> list[JobSchedule | LRScheduler]:
    """The script's is made for each of several optimizers. The job's keeps all their ratios."""
    built = (
        build_scheduler(one, factory, settings, total_steps)
        for one in (members_of(optimizer) if factory else [optimizer])
    )
    return [scheduler for scheduler in built if scheduler is not None]


def learning_rate(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr") or 0)


def step_scheduler(scheduler: JobSchedule | LRScheduler) -> None:
    with warnings.catch_warnings():
        # After a skipped update torch suspects a wrong order of calls; but the schedule must not slip.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        scheduler.step()


class LossScale:
    """torch's GradScaler, with its scale kept on the host: each reading from a GPU would wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._scaler = device, torch.amp.GradScaler(device.type)
        self._scaler.scale(torch.zeros((), device=device))  # it sets itself up on first use
        self.value = self._scaler.get_scale()

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        self._scaler.unscale_(optimizer)

    def step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Steps the optimizer, unless a gradient has overflowed. Returns whether it did."""
        self._scaler.step(optimizer)
        self._scaler.update()
        before, self.value = self.value, self._scaler.get_scale()
        return self.value >= before

    def advance(self, *, overflowed: bool) -> None:
        """For a step whose gradient it has not seen. It is shown one that has fared alike."""
        stand_in = torch.zeros(1, device=self._device, requires_grad=True)
        stand_in.grad = torch.full_like(stand_in, math.inf if overflowed else 0)
        self.step(torch.optim.SGD([stand_in]))

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler.load_state_dict(state)
        self.value = self._scaler.get_scale()


class Updater:
    """The optimizer with its scheduler, its clipping and its loss scale."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[JobSchedule | LRScheduler],
        max_grad_norm: float | None,
        compute: ComputeDevice,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise Refusal(f"max_grad_norm must be above 0, or None for no clipping. It is {max_grad_norm!r}.")
        self.optimizer = optimizer
        self._schedulers = schedulers
        self.max_grad_norm = max_grad_norm
        self._scale = LossScale(compute.device) if compute.precision == "fp16" else None

    @property
    def stateful_parts(self) -> dict[str, Any]:
        """In the order in which they must be loaded: the scheduler has the last word on the rate."""
        schedulers = {f"scheduler {n}" if n else "scheduler": one for n, one in enumerate(self._schedulers)}
        return {"optimizer": self.optimizer, **schedulers, **({"loss_scale": self._scale} if self._scale else {})}

    @property
    def trained(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def parameters(self) -> list[torch.Tensor]:
        """Those that it trains and that have a gradient."""
        return [parameter for parameter in self.trained if parameter.grad is not None]

    @property
    def scales_loss(self) -> bool:
        return self._scale is not None

    @property
    def loss_scale(self) -> float:
        return self._scale.value if self._scale else 1.0

    def move_schedule(self, before: float, after: float) -> None:
        """Both in steps of progress."""
        for scheduler in self._schedulers:
            if isinstance(scheduler, JobSchedule):
                scheduler.move_to(after)
            else:
                for _ in range(int(before), int(after)):
                    step_scheduler(scheduler)

    def update(self, before_step: Callable[[], object]) -> bool:
        """Clip the gradient and apply it. False if it has overflowed, and so was not applied."""
        if not (parameters := self.parameters):
            raise Refusal(NOTHING_TO_TRAIN)
        if self._scale:
            self._scale.unscale(self.optimizer)
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        before_step()
        if self._scale:
            return self._scale.step(self.optimizer)  # an overflow on one worker is in everyone's sum, so all skip
        try:
            self.optimizer.step()
        except (AssertionError, RuntimeError) as error:
            if is_raised_by_dtensor(error):
                raise Refusal(
                    f"sharding Full does not go with {type(self.optimizer).__name__}, whose step fails on sharded "
                    f"parameters with {error!r}. Use AdamW or SGD, or sharding Optimizer."
                ) from error
            raise
        return True

    def update_shard(self, norms: Sequence[torch.Tensor], *, overflowed: bool) -> None:
        """As `update`, with only some of the gradients, which are unscaled. `norms` are those of all."""
        if self._scale:
            self._scale.advance(overflowed=overflowed)
        if overflowed:
            return
        if self.max_grad_norm is not None and (parameters := self.parameters):
            # A norm is its own norm, so torch adds these up just as it would the gradients'.
            total = torch.nn.utils.get_total_norm(norms)
            torch.nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, total)
        self.optimizer.step()
