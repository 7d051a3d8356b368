"""Steadystep in DeepSpeed's engine, or only in its config, which needs neither DeepSpeed nor torch."""

import os
from collections.abc import Mapping
from typing import Any

from steadystep.contract import env
from steadystep.contract.batch import BatchPlan, full_step_plan
from steadystep.contract.deepspeed import filled_config, total_steps, with_batch_sizes
from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import Experiment, SettingError

__all__ = ["fill_config", "initialize"]


def initialize(*, config: Mapping[str, Any], **arguments: Any) -> Any:
    """`deepspeed.initialize`, with the job's batch sizes, and its learning rate at every step."""
    import deepspeed

    from steadystep.training.optim.update import JobSchedule

    experiment = _experiment()
    if not (experiment and (rate := experiment.learning_rate)):
        return deepspeed.initialize(config=fill_config(config), **arguments)
    if arguments.pop("lr_scheduler", None):
        raise SettingError("spec.learningRate", "the script passes an lr_scheduler too. Remove one of them")
    schedule = Schedule(rate, total_steps(experiment))
    # No scheduler that a config can name follows the job's curve exactly.
    unscheduled = {key: value for key, value in config.items() if key != "scheduler"}
    engine, optimizer, loader, scheduler = deepspeed.initialize(
        config=with_batch_sizes(unscheduled, experiment, _plan(experiment)),
        lr_scheduler=lambda optimizer: JobSchedule(optimizer, schedule),
        **arguments,
    )
    engines_step = engine.step

    def step(*positional: Any, **named: Any) -> None:
        engines_step(*positional, **named)
        scheduler.move_to(engine.global_steps)  # after an overflow the engine counts the step, but not its scheduler

    engine.step = step
    return engine, optimizer, loader, scheduler


def fill_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the config with the job's batch sizes and schedule. Outside a job, a plain copy.

    Raises ValueError at a size at which the global batch would not be exact.
    """
    experiment = _experiment()
    return filled_config(config, experiment, _plan(experiment)) if experiment else dict(config)


def _experiment() -> Experiment | None:
    return env.job_settings(os.environ).experiment if env.SETTINGS in os.environ else None


def _plan(experiment: Experiment) -> BatchPlan:
    return full_step_plan(experiment, *env.replica_shape(os.environ), exact=True)
