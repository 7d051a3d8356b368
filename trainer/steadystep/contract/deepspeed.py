"""A DeepSpeed config's share of the plan."""

from collections.abc import Mapping
from typing import Any

from steadystep.contract.batch import BatchPlan
from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import Experiment, LearningRate, SettingError
from steadystep.contract.timeline import known_total_steps

_DECAYING = ("WarmupDecayLR", "WarmupCosineLR")
_SHORTEST_WARMUP = 2  # DeepSpeed allows no less


def filled_config(config: Mapping[str, Any], experiment: Experiment, exact_plan: BatchPlan) -> dict[str, Any]:
    filled = with_batch_sizes(config, experiment, exact_plan)
    if rate := experiment.learning_rate:
        filled["scheduler"] = _scheduler(rate, total_steps(experiment))
        if "optimizer" in config:
            filled["optimizer"] = _with_params(config["optimizer"], lr=rate.peak)
    elif config.get("scheduler", {}).get("type") in _DECAYING:
        filled["scheduler"] = _with_params(config["scheduler"], total_num_steps=total_steps(experiment))
    return filled


def with_batch_sizes(config: Mapping[str, Any], experiment: Experiment, exact_plan: BatchPlan) -> dict[str, Any]:
    return {
        **config,
        "train_batch_size": experiment.global_batch_size,
        "train_micro_batch_size_per_gpu": exact_plan.micro_batch_size,
        "gradient_accumulation_steps": exact_plan.accumulation_steps,
    }


def total_steps(experiment: Experiment) -> int:
    if (total := known_total_steps(experiment)) is None:
        raise SettingError("spec.data.samples", "required with epochs, to tell DeepSpeed's scheduler the run's length")
    return total


def _scheduler(rate: LearningRate, total: int) -> dict[str, Any]:
    """Its lengths are the whole job's: the engine advances it once a step, at any size."""
    warmup = {"warmup_type": "linear", "warmup_num_steps": max(_SHORTEST_WARMUP, Schedule(rate, total).warmup_steps)}
    match rate.schedule:
        case "Constant":
            return {"type": "WarmupLR", "params": {**warmup, "warmup_max_lr": rate.peak}}
        case "Linear":
            rates = {"warmup_min_lr": rate.final, "warmup_max_lr": rate.peak}
            return {"type": "WarmupDecayLR", "params": {**warmup, **rates, "total_num_steps": total}}
        case "Cosine":
            floor = {"cos_min_ratio": rate.final / rate.peak}
            return {"type": "WarmupCosineLR", "params": {**warmup, **floor, "total_num_steps": total}}
    raise SettingError("spec.learningRate.schedule", f"DeepSpeed has no scheduler for {rate.schedule}")


def _with_params(section: Mapping[str, Any], **params: float) -> dict[str, Any]:
    return {**section, "params": {**section.get("params", {}), **params}}
