"""Steadystep in a DeepSpeed config. Imports neither DeepSpeed nor torch."""

import os
from collections.abc import Mapping
from typing import Any

from steadystep.contract import env
from steadystep.contract.batch import full_step_plan
from steadystep.contract.deepspeed import filled_config

__all__ = ["fill_config"]


def fill_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the config with the job's batch sizes and schedule. Outside a job, a plain copy.

    Raises ValueError at a size at which the global batch would not be exact.
    """
    if env.SETTINGS not in os.environ:
        return dict(config)
    experiment = env.job_settings(os.environ).experiment
    plan = full_step_plan(experiment, *env.replica_shape(os.environ), exact=True)
    return filled_config(config, experiment, plan)
