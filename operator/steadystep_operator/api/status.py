"""A TrainingJob's status. Only the operator writes it."""

from typing import Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from steadystep.contract.goodput.steptime import StepTimeModel
from steadystep.contract.messages import MAX_METRICS, Cause
from steadystep.contract.model import JsonModel
from steadystep_operator.api.model import StatusRecord
from steadystep_operator.api.spec import DurationSpec

MAX_RESIZES = 20
MAX_WARNINGS = 8

JobPhase = Literal["Pending", "Running", "Resizing", "Suspended", "Succeeded", "Failed"]


class Condition(JsonModel):
    type: str = Field(description="What the condition is about.")
    status: Literal["True", "False"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field(default="", description="Why, for people.")
    last_transition_time: str = Field(
        description="When `status` last changed.", json_schema_extra={"format": "date-time"}
    )


class ResizeRecord(JsonModel):
    generation: int = Field(description="The generation of workers that the resize began.")
    cause: Cause = Field(description="Why the job was resized.")
    after_step: int | None = Field(default=None, description="The last step at the old size. Unknown under Recreate.")
    from_world_size: int = Field(description="Worker processes before.")
    to_world_size: int = Field(description="Worker processes after.")
    pause_seconds: float = Field(
        description="From the last step before to the first after, less the loop's body, so with one step in it. "
        "Under Recreate, from stopping the old pods until the new ones run."
    )
    time: str = Field(description="When the operator heard of it.", json_schema_extra={"format": "date-time"})


class WarningRecord(JsonModel):
    reason: str = Field(description="What the workers warned of, in one word.")
    message: str = Field(description="The same, for people.")
    time: str = Field(description="When the operator last heard of it.", json_schema_extra={"format": "date-time"})


@dataclass(frozen=True)
class JobStatus(StatusRecord):
    phase: JobPhase | None = Field(default=None, description="The job's state in one word.")
    reason: str | None = Field(default=None, description="What holds the job back or ended it, in one word.")
    message: str | None = Field(default=None, description="The same, for people.")
    conditions: list[Condition] = Field(
        default_factory=list,
        description="Allocated, Running, DurableOutput, StorageHealthy, ProgressLost, ScheduleDrift, ResumeDiffers, "
        "FaultyNode, Suspended, Succeeded and Failed; and for GitOps tools Ready, Reconciling and Stalled.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    observed_generation: int | None = Field(default=None, description="The metadata.generation that this describes.")
    heartbeat_time: str | None = Field(
        default=None,
        description="When the operator last wrote this: at least once a minute, unless the job is paused or finished.",
        json_schema_extra={"format": "date-time"},
    )
    pending_edits: list[str] = Field(
        default_factory=list,
        description="Fields of the spec whose edits wait for a pause or, in a finished job, until it runs again.",
    )
    accepted_duration: DurationSpec | None = Field(
        default=None, description="spec.duration, once workers have trained under it. Until then, the one before."
    )
    queue_position: int | None = Field(
        default=None,
        description="While the job waits for room for minReplicas: 1 if it is the next to be offered some.",
    )
    replicas: int | None = Field(default=None, description="Pods in the group that trains.")
    selector: str | None = Field(default=None, description="The label selector of the job's pods.")
    world_size: int | None = Field(default=None, description="Worker processes in the group that trains.")
    step: int | None = Field(default=None, description="The last finished step.")
    total_steps: int | None = Field(
        default=None, description="The length of the run. Under an adaptive batch, a forecast until it ends."
    )
    samples: int | None = Field(default=None, description="Samples trained on, up to the furthest step reached.")
    micro_batch_size: int | None = Field(default=None, description="The largest micro-batch of any worker.")
    accumulation_steps: int | None = Field(default=None, description="The most micro-batches of any worker in a step.")
    failures: int | None = Field(default=None, description="Failures of the script, counted against backoffLimit.")
    non_finite_steps: int | None = Field(default=None, description="Steps that were skipped for a NaN or an infinity.")
    learning_rate: float | None = Field(default=None, description="The rate that the last step used.")
    loss: float | None = Field(default=None, description="The loss of the last step.")
    grad_norm: float | None = Field(default=None, description="The norm of its gradient, before clipping.")
    metrics: dict[str, float] | None = Field(
        default=None, description=f"The newest of the first {MAX_METRICS} metrics that have come with the loss."
    )
    evaluation: dict[str, float] | None = Field(
        default=None, description=f"The newest of the first {MAX_METRICS} that the script has evaluated."
    )
    global_batch_size: int | None = Field(default=None, description="The batch that an adaptive job has chosen.")
    noise_scale: float | None = Field(default=None, description="The gradient noise scale, in samples.")
    work_left: float | None = Field(default=None, description="What is left of the run, in steps at globalSize.")
    seconds_left: int | None = Field(default=None, description="The time that the rest will take at the present size.")
    step_time: StepTimeModel | None = Field(default=None, description="The model of a step's time at any size.")
    last_checkpoint: int | None = Field(default=None, description="The step of the newest whole checkpoint.")
    output_path: str | None = Field(default=None, description="The output folder: within the claim, or a URI.")
    resizes: list[ResizeRecord] = Field(default_factory=list, description=f"The last {MAX_RESIZES} resizes.")
    resize_counts: dict[str, int] = Field(default_factory=dict, description="All resizes so far, by cause.")
    warnings: list[WarningRecord] = Field(
        default_factory=list, description=f"The workers' newest warning of each reason, for the last {MAX_WARNINGS}."
    )
    internal: dict[str, Any] | None = Field(
        default=None, description="What the operator needs to pick the job up after a restart. Not for other readers."
    )

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)
