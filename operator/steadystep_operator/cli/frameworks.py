"""`steadystep plan --for`: the plan in a stock framework's own terms."""

from enum import StrEnum
from typing import Any

from steadystep.contract import env
from steadystep.contract.batch import full_step_plan
from steadystep.contract.deepspeed import filled_config
from steadystep.contract.settings import LearningRate, SettingError
from steadystep_operator.api.spec import TrainingJobSpec


class Framework(StrEnum):
    ACCELERATE = "accelerate"
    TRANSFORMERS = "transformers"
    LIGHTNING = "lightning"
    DEEPSPEED = "deepspeed"


def settings_for(framework: Framework, spec: TrainingJobSpec, replicas: int) -> dict[str, Any]:
    """A stock framework takes only equal micro-batches, so a size at which there are none is refused."""
    experiment, workers = spec.experiment(), spec.workers_per_replica
    plan = full_step_plan(experiment, replicas, workers, exact=True)
    figures = env.plan_figures(experiment, replicas, workers, node_rank=0, exact=True)
    if "TOTAL_STEPS" not in figures:
        raise SettingError("spec.data.samples", f"required with epochs, to tell {framework} the run's length")
    match framework:
        case Framework.ACCELERATE:
            return {
                "num_processes": figures["WORLD_SIZE"],
                "batch_size": plan.micro_batch_size,
                "gradient_accumulation_steps": plan.accumulation_steps,
                "max_train_steps": figures["TOTAL_STEPS"],
                "num_warmup_steps": figures["ACCELERATE_WARMUP_STEPS"],
                "num_training_steps": figures["ACCELERATE_TOTAL_STEPS"],
            }
        case Framework.TRANSFORMERS:
            return {
                "per_device_train_batch_size": plan.micro_batch_size,
                "gradient_accumulation_steps": plan.accumulation_steps,
                "max_steps": figures["TOTAL_STEPS"],
                "dataloader_drop_last": experiment.drop_last,
                **(_hub_schedule(rate, figures["WARMUP_STEPS"]) if (rate := experiment.learning_rate) else {}),
            }
        case Framework.LIGHTNING:
            return {
                "devices": workers,
                "num_nodes": replicas,
                "batch_size": plan.micro_batch_size,
                "accumulate_grad_batches": plan.accumulation_steps,
                "max_steps": figures["TOTAL_STEPS"],
            }
        case Framework.DEEPSPEED:
            return filled_config({}, experiment, plan)


def _hub_schedule(rate: LearningRate, warmup_steps: int) -> dict[str, Any]:
    decay = {"num_decay_steps": rate.decay_steps, "min_lr_ratio": rate.final / rate.peak}
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "Constant": ("constant_with_warmup", {}),
        "Linear": ("polynomial", {"lr_end": rate.final, "power": 1.0}) if rate.final else ("linear", {}),
        "Cosine": ("cosine_with_min_lr", {"min_lr": rate.final}) if rate.final else ("cosine", {}),
        "WarmupStableDecay": ("warmup_stable_decay", decay),
    }
    kind, options = kinds[rate.schedule]
    return {
        "learning_rate": rate.peak,
        "warmup_steps": warmup_steps,
        "lr_scheduler_type": kind,
        **({"lr_scheduler_kwargs": options} if options else {}),
    }
