"""What defines an experiment, whatever its size."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from steadystep.contract.model import JsonModel

MAX_GLOBAL_BATCH_SIZE = 2**24
MAX_SAMPLES = 10**12
MAX_STEPS = 10**12
MAX_EPOCHS = 10**6
MAX_SEED = 2**63 - 1
MAX_REPLICAS = 1024
MAX_WORKERS_PER_REPLICA = 64

ScheduleName = Literal["Constant", "Linear", "Cosine", "WarmupStableDecay"]
Reproducibility = Literal["Rounding", "Bitwise"]
ScalingRule = Literal["AdaScale", "AdamScale", "Linear", "SquareRoot"]
Verification = Literal["Enforce", "Warn", "Disabled"]
Sharding = Literal["None", "Optimizer", "Full"]
ResizeStrategy = Literal["InPlace", "Relaunch", "Recreate"]
BatchSize = Annotated[int, Field(ge=1, le=MAX_GLOBAL_BATCH_SIZE)]


class SettingError(ValueError):
    """Settings that cannot work together. `field` is the path of the culprit in a TrainingJob."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")


class LearningRate(JsonModel):
    schedule: ScheduleName
    peak: float = Field(gt=0)
    final: float = Field(default=0, ge=0)
    warmup_steps: int | None = Field(default=None, ge=0)
    warmup_fraction: float | None = Field(default=None, ge=0, le=1)
    decay_steps: int | None = Field(default=None, ge=1)


class Adaptive(JsonModel):
    max_global_batch_size: BatchSize
    scaling: ScalingRule | None = None  # None: the form of AdaScale that suits the optimizer


class SourceShape(JsonModel):
    """A stream, or a map-style dataset in a mixture."""

    shards: int | None = None
    samples: int | None = None
    shuffle_buffer: int = 0
    weight: float = 1


class DataOrder(JsonModel):
    kind: Literal["Sequential", "Weighted", "ByLength", "Stream", "Mix"]
    digest: str = ""  # of the weights or the lengths
    sources: tuple[SourceShape, ...] = ()


class Experiment(JsonModel):
    """The settings that decide the result, and so may not change when a run resumes."""

    global_batch_size: BatchSize
    max_micro_batch_size: BatchSize | None = None  # None: a worker takes its whole share in one micro-batch
    drop_last: bool = False
    samples: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    seed: int = Field(default=0, ge=0, le=MAX_SEED)
    epochs: int | None = Field(default=None, ge=1, le=MAX_EPOCHS)
    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    learning_rate: LearningRate | None = None
    reproducibility: Reproducibility = "Rounding"
    adaptive: Adaptive | None = None
    order: DataOrder | None = None  # the script's choice. None: a map-style dataset, shuffled for each epoch

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("set exactly one of epochs and steps")
        if self.bitwise and self.max_micro_batch_size is None:
            raise ValueError("Bitwise needs max_micro_batch_size, which fixes how a step is cut")
        return self

    @property
    def bitwise(self) -> bool:
        return self.reproducibility == "Bitwise"

    def with_micro_limit(self, limit: int | None) -> Self:
        return self.model_validate(dict(self) | {"max_micro_batch_size": limit})


DEFAULT_CHECKPOINT_MINUTES = 10.0


class CheckpointPolicy(JsonModel):
    """With neither interval set, a checkpoint is due every DEFAULT_CHECKPOINT_MINUTES."""

    every_steps: int | None = Field(default=None, ge=1)
    every_minutes: float | None = Field(default=None, gt=0)
    keep: int = Field(default=3, ge=1)

    @property
    def every_seconds(self) -> float | None:
        minutes = self.every_minutes or (None if self.every_steps else DEFAULT_CHECKPOINT_MINUTES)
        return minutes and minutes * 60


class StartFrom(JsonModel):
    """Another run's checkpoint, which a run begins with."""

    path: str  # of that run's output folder
    step: int | None = Field(default=None, ge=0)  # None: its newest
    skip_steps: tuple[int, ...] = ()  # later ones, whose updates are left out


class JobSettings(JsonModel):
    """What a job tells its workers when they start."""

    version: Literal[1, 2, 3] = 1
    job_id: str = Field(pattern=r"^[A-Za-z0-9-]{1,64}$")  # differs between two jobs that use one output folder
    experiment: Experiment
    checkpoint: CheckpointPolicy = CheckpointPolicy()
    shared_output: bool = True  # False when each replica has an output folder of its own
    balance: bool = True  # share each step out by the workers' measured speeds
    device_micro_batch_size: BatchSize | None = None  # this replica's limit, in place of the job's; not for Bitwise
    resize_strategy: ResizeStrategy = "InPlace"
    derived_env: tuple[tuple[str, str], ...] = ()  # the user's variables that refer to others, as written
    verification: Verification | None = None  # None: as the script says, or else Enforce
    step_timeout_seconds: float | None = Field(default=None, gt=0)  # None: the limit follows the times of the steps
    start_from: StartFrom | None = None
    output_uri: str | None = None  # the output folder, if it is in an object store
    sharding: Sharding | None = None  # None: as the script says

    @staticmethod
    def version_for(start_from: object, output_uri: object, sharding: Sharding | None) -> Literal[1, 2, 3]:
        """The lowest that will do, so that a library which does not know a setting fails, and no other."""
        return 3 if sharding not in (None, "None") else 2 if start_from or output_uri else 1

    def with_experiment(self, experiment: Experiment) -> Self:
        return self.model_validate(dict(self) | {"experiment": experiment})
