"""Compares what a framework really did in a step with the plan. Pure."""

import math
from dataclasses import dataclass

from steadystep.contract.steplog import StepRecord


@dataclass(frozen=True)
class StepFacts:
    """What a framework did in one step, beside what was planned."""

    record: StepRecord  # its samples are those that went through a backward pass
    planned_samples: int
    planned_rate: float | None  # None if only the script's scheduler knows it
    updates: int  # of the optimizer
    scheduler_steps: int | None  # None without a scheduler that should advance with each step
    scheduler_length: int | None  # in steps, if it tells
    total_steps: int
    has_unknown_scheduler: bool
    micro_batches: int  # on each process
    other_optimizer: str | None = None  # the class of one that has stepped too, and trains other parameters
    follows_a_metric: bool = False  # a scheduler of the script's does
    overridden_rate: float | None = None  # what the script has set for the next step, in vain


def drift(step: StepFacts) -> str | None:
    """How the step left the plan, and the likely cause."""
    record = step.record
    if record.samples != step.planned_samples:
        return (
            f"Step {record.step} learned from {record.samples} samples, where the plan has {step.planned_samples}: "
            "the script skips batches, or their backward pass does not go through Steadystep."
        )
    if step.other_optimizer:
        return (
            f"In step {record.step} a second optimizer stepped, a {step.other_optimizer}. Only the Run's own is "
            "checked: with alternating optimizers, as in a GAN, the result depends on the job's size."
        )
    if step.updates != 1 and not record.skipped:
        cause = "gradients are not being accumulated" if step.updates == step.micro_batches else "it should step once"
        return f"In step {record.step} the optimizer stepped {step.updates} times: {cause}."
    if step.planned_rate is not None:
        if math.isclose(record.lr, step.planned_rate, rel_tol=1e-6, abs_tol=1e-12):
            return _override(step)
        cause = _scheduler_fault(step) or (
            "the script's plateau scheduler rules the rate, so remove the job's learningRate"
            if step.follows_a_metric
            else "the script sets the rate itself, or its scheduler has another shape or length"
        )
        return (
            f"Step {record.step} used a learning rate of {record.lr:.6g}, where the plan has {step.planned_rate:.6g}: "
            f"{cause}."
        )
    fault = _scheduler_fault(step)
    return f"The learning rate depends on the job's size: {fault}." if fault else None


def _override(step: StepFacts) -> str | None:
    if step.overridden_rate is None:
        return None
    return (
        f"After step {step.record.step} the script set a learning rate of {step.overridden_rate:.6g}, as a plateau "
        "scheduler does, but the job's learningRate overrides it. Remove one of them."
    )


def _scheduler_fault(step: StepFacts) -> str | None:
    if step.has_unknown_scheduler:
        return "the optimizer has a scheduler that Steadystep was not given, and that starts over at each resize"
    count = step.scheduler_steps
    if count == 1 and step.micro_batches > 1 and step.scheduler_length == step.total_steps * step.micro_batches:
        return f"the scheduler is built for the run's {step.scheduler_length} passes, not its {step.total_steps} steps"
    if count is None or count == 1 or step.record.skipped:
        return None
    reasons = {
        step.micro_batches * step.record.world_size: ", once for each pass of each process",
        step.micro_batches: ", once for each accumulation pass",
        step.record.world_size: ", once for each process, as it does if Accelerate has prepared it",
    }
    return f"the scheduler advances {count} times a step{reasons.get(count, '')}"
