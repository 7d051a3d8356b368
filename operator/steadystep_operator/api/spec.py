"""A TrainingJob's spec. The descriptions are what `kubectl explain` shows."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from steadystep.contract import env, settings, uris
from steadystep.contract.batch import BatchPlan, full_step_plan
from steadystep.contract.goodput.batch_size import BatchLimits, batch_limits
from steadystep.contract.settings import BatchSize, CheckpointPolicy, Experiment, Reproducibility, ScheduleName
from steadystep_operator.api.model import ClosedModel
from steadystep_operator.api.names import DNS_SUBDOMAIN, LABEL_KEY, PRODUCT_LABEL
from steadystep_operator.api.template import Container, PodTemplate, command_problem

_MAX_PRODUCTS = 32
_MAX_URI = 768  # a store takes keys of 1,024 bytes, and the run has names of its own
_MAX_SKIPPED_STEPS = 1000

_Steps = Annotated[int, Field(ge=1, le=settings.MAX_STEPS)]


class AdaptiveSpec(ClosedModel):
    max_global_size: BatchSize = Field(description="The largest batch to choose.")
    scaling: settings.ScalingRule | None = Field(
        default=None,
        description="How the learning rate follows the batch. By default AdamScale for Adam and its kin, "
        "and AdaScale for other optimizers.",
    )

    def as_setting(self) -> settings.Adaptive:
        return settings.Adaptive(max_global_batch_size=self.max_global_size, scaling=self.scaling)


class BatchSpec(ClosedModel):
    global_size: BatchSize = Field(
        description="The samples in one step, over all nodes. It need not divide by anything. Immutable."
    )
    max_micro_size: BatchSize | None = Field(
        default=None,
        description="The most samples that one device takes at once; by default its whole share of a step. "
        "Required and immutable under Bitwise.",
    )
    max_micro_size_by_product: dict[str, BatchSize] | None = Field(
        default=None,
        max_length=_MAX_PRODUCTS,
        description=f"A limit in place of maxMicroSize, by the value of a node's {PRODUCT_LABEL} label. "
        "Under Bitwise, a product with a smaller limit is not used. An edit takes effect after a pause.",
    )
    balance: bool = Field(
        default=True,
        description="Deal each step's samples by the workers' measured speeds, not evenly. "
        "An edit takes effect after a pause.",
    )
    adaptive: AdaptiveSpec | None = Field(
        default=None,
        description="Let the job choose the batch that trains it fastest, from globalSize up. The run's length and "
        "the schedule then count progress, in steps' worth at globalSize. Immutable.",
    )
    drop_last: bool = Field(default=False, description="Leave out the short step at the end of an epoch. Immutable.")


class DataSpec(ClosedModel):
    samples: int | None = Field(
        default=None,
        ge=1,
        le=settings.MAX_SAMPLES,
        description="The dataset's length. It lets a plan be made before the job starts, and is checked then.",
    )
    seed: int = Field(default=0, ge=0, le=settings.MAX_SEED, description="Fixes the order of the samples.")


class DurationSpec(ClosedModel):
    epochs: int | None = Field(default=None, ge=1, le=settings.MAX_EPOCHS, description="Passes over the dataset.")
    steps: _Steps | None = Field(default=None, description="Optimizer updates of the whole job.")

    def __str__(self) -> str:
        return f"epochs {self.epochs}" if self.epochs else f"steps {self.steps}"


class LearningRateSpec(ClosedModel):
    schedule: ScheduleName = Field(description="The curve after the warm-up. WarmupStableDecay decays by cosine.")
    peak: float = Field(gt=0, description="The first parameter group's rate at the end of the warm-up.")
    final: float = Field(default=0, ge=0, description="The rate that the decay ends at. Unused under Constant.")
    warmup_steps: int | None = Field(
        default=None, ge=0, le=settings.MAX_STEPS, description="Steps of linear warm-up from 0. By default none."
    )
    warmup_fraction: float | None = Field(
        default=None, ge=0, le=1, description="The warm-up as a fraction of all steps, rounded up."
    )
    decay_steps: _Steps | None = Field(default=None, description="The length of the decay of WarmupStableDecay.")


class CheckpointSpec(ClosedModel):
    claim_name: str | None = Field(
        default=None,
        max_length=253,
        pattern=f"^{DNS_SUBDOMAIN}$",
        description="A PersistentVolumeClaim that all pods can mount. With neither this nor uri, the output goes with "
        "the pods and a started job cannot be paused. Immutable.",
    )
    uri: str | None = Field(
        default=None,
        max_length=_MAX_URI,
        description=f"The output folder in an object store, in place of a claim: {uris.FORM}. "
        "One that holds a run resumes it. Immutable.",
    )
    path: str | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="The output folder within the claim; by default <name>-<uid>. "
        "A path that holds a run resumes it. Immutable.",
    )
    every_steps: _Steps | None = Field(default=None, description="Save a checkpoint every so many steps.")
    every_minutes: float | None = Field(
        default=None,
        gt=0,
        description="Save a checkpoint every so many minutes. "
        f"With neither interval set, {settings.DEFAULT_CHECKPOINT_MINUTES:g}.",
    )
    keep: int = Field(default=CheckpointPolicy().keep, ge=1, le=10**6, description="How many checkpoints to keep.")

    @property
    def outlives_pods(self) -> bool:
        return bool(self.claim_name or self.uri)


class StartFromSpec(ClosedModel):
    path: str = Field(
        min_length=1,
        max_length=1024,
        pattern=r"^[^\x00-\x1f\x7f]+$",
        description="The other run's output folder: a URI, or a path within this job's claim or beside its uri. "
        "It is only read.",
    )
    step: _Steps | None = Field(default=None, description="The step of one of its checkpoints; by default the newest.")
    skip_steps: list[_Steps] | None = Field(
        default=None, max_length=_MAX_SKIPPED_STEPS, description="Later steps whose updates are left out."
    )


class PlacementSpec(ClosedModel):
    within: str | None = Field(
        default=None,
        max_length=317,
        pattern=f"^{LABEL_KEY}$",
        description="One of the operator's topology keys, or kubernetes.io/hostname. All pods go on nodes that have "
        "one value of this label. An edit takes effect after a pause.",
    )
    wake_autoscaler: bool = Field(
        default=False, description="Keep a Pending pod for each missing replica, so that a node autoscaler adds nodes."
    )


class TrainingJobSpec(ClosedModel):
    replicas: int = Field(
        default_factory=lambda: 1,  # not the CRD's default, which could not follow minReplicas
        ge=0,
        le=settings.MAX_REPLICAS,
        description="Pods wanted; by default minReplicas. `kubectl scale` sets it. 0 checkpoints and pauses the job.",
    )
    min_replicas: int = Field(
        default=1, ge=1, le=settings.MAX_REPLICAS, description="The job runs with this many pods, or holds nothing."
    )
    suspend: bool | None = Field(
        default=None, description="True checkpoints and pauses the job, as 0 replicas do, and keeps `replicas`."
    )
    gpus_per_replica: int = Field(
        default=1,
        ge=0,
        le=settings.MAX_WORKERS_PER_REPLICA,
        description="GPUs in each pod, with one process for each. 0 is one CPU process. Immutable.",
    )
    device_class_name: str | None = Field(
        default=None,
        max_length=253,
        pattern=f"^{DNS_SUBDOMAIN}$",
        description="Ask for the GPUs by Dynamic Resource Allocation, from this DeviceClass. Immutable.",
    )
    batch: BatchSpec = Field(description="The size of a step, which stays the same at any number of replicas.")
    data: DataSpec = Field(default=DataSpec(), description="The dataset's length and order. Immutable.")
    duration: DurationSpec = Field(
        description="The length of the run, in either epochs or steps. It can be raised, on a finished job too, "
        "as long as no step that is made would have had another learning rate."
    )
    learning_rate: LearningRateSpec | None = Field(
        default=None, description="The schedule. Without it the script's own scheduler rules. Immutable."
    )
    reproducibility: Reproducibility = Field(
        default="Rounding",
        description="How closely runs of different sizes agree: up to floating-point rounding, "
        "or bit for bit on the same hardware. Immutable.",
    )
    resize_strategy: settings.ResizeStrategy = Field(
        default="InPlace",
        description="How the job changes size. InPlace: nothing restarts; for the library's loop. Relaunch: the pods "
        "stay, and their processes checkpoint and start again; for a framework's loop. Recreate: the pods are "
        "replaced; for an image with nothing of Steadystep in it. Immutable.",
    )
    sharding: settings.Sharding | None = Field(
        default=None,
        description="What is spread over the workers, for a model whose state does not fit on each. Optimizer: the "
        "optimizer's state, with two holders for each part. Full: the weights too, by FSDP2; it needs the "
        "resizeStrategy Relaunch. By default the script decides, and otherwise it is None. Immutable.",
    )
    verification: settings.Verification | None = Field(
        default=None,
        description="What the job's checks of itself do when they find something. Enforce: repair it, or refuse. "
        "Warn: say so. Disabled: make none. By default the script decides, and otherwise it is Enforce. Immutable.",
    )
    step_timeout_seconds: int | None = Field(
        default=None,
        ge=1,
        le=2**31 - 1,
        description="A worker that spends longer on one step's data, loss and gradient counts as hung. "
        "By default the limit follows the job's own steps.",
    )
    backoff_limit: int = Field(default=6, ge=0, le=10**6, description="Failures of the script before the job fails.")
    attempt: int | None = Field(
        default=None,
        ge=1,
        le=2**31 - 1,
        description="By default 1. Raising it takes a failed job on from its checkpoint, as `steadystep retry` does.",
    )
    ttl_seconds_after_finished: int | None = Field(
        default=None,
        ge=0,
        le=2**31 - 1,
        description="Delete the job and its pods this long after it has succeeded or failed. "
        "The output on its claim stays. By default the job is kept.",
    )
    checkpoint: CheckpointSpec = Field(default=CheckpointSpec(), description="Where the output goes, and how often.")
    start_from: StartFromSpec | None = Field(
        default=None,
        description="Begin with another run's checkpoint: its weights, its optimizer's state and its place in the "
        "data. The duration and the learning rate are this job's. Immutable.",
    )
    placement: PlacementSpec = Field(default=PlacementSpec(), description="Where on a cluster the pods may go.")
    template: PodTemplate | None = Field(
        default=None,
        description="The pod template. Without one, the bundled trainer runs. An edit takes effect after a pause.",
    )

    @model_validator(mode="wrap")
    @classmethod
    def _starts_at_its_minimum(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(fields, dict) and fields.get("replicas") is None:
            minimum = fields.get("minReplicas")
            if type(minimum) is int and 1 <= minimum <= settings.MAX_REPLICAS:  # or that field is blamed alone
                spec = validate({**fields, "replicas": minimum})
                spec.model_fields_set.discard("replicas")  # written out, it would undo a `kubectl scale`
                return spec
        return validate(fields)

    @property
    def wanted_replicas(self) -> int:
        return 0 if self.suspend else self.replicas

    @property
    def workers_per_replica(self) -> int:
        return max(1, self.gpus_per_replica)

    @property
    def recreates(self) -> bool:
        return self.resize_strategy == "Recreate"

    def experiment(self, max_micro_size: int | None = None) -> Experiment:
        """With a device's limit in place of the job's, if one is given."""
        rate = self.learning_rate
        return Experiment(
            global_batch_size=self.batch.global_size,
            max_micro_batch_size=max_micro_size or self.batch.max_micro_size,
            drop_last=self.batch.drop_last,
            samples=self.data.samples,
            seed=self.data.seed,
            epochs=self.duration.epochs,
            steps=self.duration.steps,
            learning_rate=settings.LearningRate.model_validate(rate.model_dump()) if rate else None,
            reproducibility=self.reproducibility,
            adaptive=self.batch.adaptive.as_setting() if self.batch.adaptive else None,
        )

    def step_plan(self, replicas: int) -> BatchPlan:
        """Raises SettingError for a size that the job cannot run at."""
        return full_step_plan(self.experiment(), replicas, self.workers_per_replica, exact=self.recreates)

    def plan_env(self, replicas: int, node_rank: int, max_micro_size: int | None = None) -> dict[str, str]:
        experiment = self.experiment(max_micro_size)
        return env.plan_env(experiment, replicas, self.workers_per_replica, node_rank, exact=self.recreates)

    def batch_limits(self) -> BatchLimits:
        return batch_limits(self.experiment(), self.data.samples)

    def checkpoint_policy(self) -> CheckpointPolicy:
        checkpoint = self.checkpoint
        return CheckpointPolicy(
            every_steps=checkpoint.every_steps, every_minutes=checkpoint.every_minutes, keep=checkpoint.keep
        )

    def trainer_container(self) -> Container:
        return (self.template or PodTemplate()).trainer_container(with_launcher=self.recreates)

    def command_problem(self) -> str | None:
        return None if self.recreates else command_problem(self.trainer_container())

    def derived_env(self) -> tuple[tuple[str, str], ...]:
        """The variables that a relaunch must fill in again. They are set last, so none may have a name of ours."""
        variables = self.trainer_container().env if self.resize_strategy == "Relaunch" else ()
        own = (one for one in variables if not one.name.startswith(env.PREFIX))
        return tuple((one.name, one.value) for one in own if one.value and "$(" in one.value)

    def source(self, folder_of: Callable[[str], object]) -> settings.StartFrom | None:
        """`folder_of` says where the workers find a path."""
        if (own := self.start_from) is None:
            return None
        return settings.StartFrom(path=str(folder_of(own.path)), step=own.step, skip_steps=tuple(own.skip_steps or ()))

    def job_settings(
        self, job_id: str, source: settings.StartFrom | None = None, output_uri: str | None = None
    ) -> settings.JobSettings:
        return settings.JobSettings(
            version=settings.JobSettings.version_for(source, output_uri, self.sharding),
            start_from=source,
            output_uri=output_uri,
            job_id=job_id,
            experiment=self.experiment(),
            checkpoint=self.checkpoint_policy(),
            balance=self.batch.balance,
            resize_strategy=self.resize_strategy,
            derived_env=self.derived_env(),
            verification=self.verification,
            sharding=self.sharding,
            step_timeout_seconds=self.step_timeout_seconds,
        )
