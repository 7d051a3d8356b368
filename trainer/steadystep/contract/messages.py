"""What the coordinator, the agents and the workers tell each other: one JSON object a line.

Each message carries its sender's whole state, so a lost or repeated one does no harm.
"""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from steadystep.contract.goodput.steptime import StepTimeModel
from steadystep.contract.model import JsonModel
from steadystep.contract.settings import MAX_GLOBAL_BATCH_SIZE, MAX_REPLICAS, MAX_WORKERS_PER_REPLICA, BatchSize

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 512 * 1024
MAX_TEXT = 2000
MAX_OUTPUT = 1500
MAX_RECENT = 8
MAX_METRICS, MAX_METRIC_NAME = 16, 100

Count = Annotated[int, Field(ge=0, le=2**63 - 1)]
Name = Annotated[str, Field(min_length=1, max_length=253)]
Port = Annotated[int, Field(ge=1, le=65535)]
Text = Annotated[str, Field(max_length=MAX_TEXT)]
MetricName = Annotated[str, Field(min_length=1, max_length=MAX_METRIC_NAME)]
Metrics = Annotated[dict[MetricName, float], Field(max_length=MAX_METRICS)]

# Why a generation was issued. scale: the wanted size changed. drain: a member was told to stop.
# failure: a member was lost, or replaced after a loss. preemption: another job was given its room.
# move: a replica goes to another node. reconfigure: same members, another micro-batch limit.
Cause = Literal["start", "scale", "drain", "failure", "preemption", "move", "reconfigure"]

Phase = Literal[
    "starting",  # the script has not reached `train`
    "ready",  # warm, and never yet in a generation
    "forming",  # meeting its peers, or taking their state
    "training",
    "holding",  # at the generation's `hold_after`
    "broken",  # its group ended early; it waits for another generation
    "finished",  # training is complete; the code below the loop runs
    "left",  # gone from the job in good order
]


class Hello(JsonModel):
    """The first message on a connection, from the side that opened it."""

    kind: Literal["hello"] = "hello"
    protocol: int = PROTOCOL_VERSION
    token: str = Field(max_length=256)
    local_rank: int | None = Field(default=None, ge=0, lt=MAX_WORKERS_PER_REPLICA)  # set by workers, like pid
    pid: int | None = Field(default=None, ge=1)


class Seat(JsonModel):
    """A replica's place in a generation, and the address of its rendezvous store."""

    name: Name
    host: Name
    store_port: Port
    node: Count | None = None  # the same for seats on one machine


class Generation(JsonModel):
    """Who trains together, the main worker's replica first. With the job's settings, that fixes the batch plan."""

    kind: Literal["generation"] = "generation"
    number: Count
    seats: tuple[Seat, ...] = Field(max_length=MAX_REPLICAS)
    cause: Cause
    revoked: Count = 0  # groups up to this number are broken: drop them now, not at a step boundary
    halt: bool = False  # checkpoint and leave, in place of training
    hold_after: Count | None = None  # from this step on, wait for the next generation
    max_micro_batch_size: BatchSize | None = None
    nodes: int = Field(default=1, ge=1, le=MAX_REPLICAS)  # the machines that the seats are on

    @property
    def members(self) -> frozenset[str]:
        return frozenset(seat.name for seat in self.seats)

    def revokes(self, other: "Generation") -> bool:
        return self.revoked >= other.number


class Stop(JsonModel):
    """From an agent that got SIGTERM: finish the step, then leave."""

    kind: Literal["stop"] = "stop"


class Progress(JsonModel):
    step: Count
    total_steps: Count  # 0 if it is not known, as of a stream's epochs
    samples: Count  # seen since step 1
    world_size: Count
    micro_batch_size: Count = 0  # until a step has been made
    accumulation_steps: Count = 0
    learning_rate: float | None = None
    loss: float | None = None
    grad_norm: float | None = None
    metrics: Metrics | None = None  # of that step
    evaluation: Metrics | None = None  # the newest of each name
    global_batch_size: Count | None = None  # if it is adaptive
    noise_scale: float | None = Field(default=None, ge=0, le=MAX_GLOBAL_BATCH_SIZE * 2)
    step_time: StepTimeModel | None = None
    work_left: float | None = Field(default=None, ge=0, le=2**63)  # in steps at the base batch
    seconds_left: Count | None = None
    non_finite_steps: Count = 0  # skipped since step 1


class Resize(JsonModel):
    generation: Count
    cause: Cause
    after_step: Count
    from_world_size: Count
    to_world_size: Count
    pause_seconds: float = Field(ge=0)  # from the loop's body before to the end of the first step after


class Notice(JsonModel):
    """Something that the job's owner should hear of once. `number` rises within a member."""

    number: Count
    reason: str = Field(pattern=r"^[A-Za-z]{1,64}$")
    message: Text


def with_notice(notices: tuple[Notice, ...], reason: str, message: str) -> tuple[Notice, ...]:
    number = notices[-1].number + 1 if notices else 1
    return (*notices, Notice(number=number, reason=reason, message=message[:MAX_TEXT]))[-MAX_RECENT:]


class Exit(JsonModel):
    """How a member's processes ended."""

    code: int = Field(ge=-255, le=255)  # negative for a signal
    message: Text = ""
    permanent: bool = False  # trying again cannot help
    turned_away: bool = False  # a joiner that differs from the workers that train. They go on without it
    no_gpu: bool = False  # it was given GPUs, and found none
    output: Text | None = None  # the last lines of both streams, up to MAX_OUTPUT characters


class LastStep(JsonModel):
    """What the pause of the next resize is measured from."""

    time: float  # on this host's monotonic clock
    members: str  # a digest of the group's seats
    world_size: Count
    cause: Cause | None = None  # of the first generation since


class Divergence(JsonModel):
    """The last time that the workers' states differed."""

    step: Count  # after which it was seen
    tensor: Text
    verified_step: Count  # that they went back to
    times: Count  # that they have gone back to that step


class Handover(JsonModel):
    """Under Relaunch, a script's last word: it ends so that it can be started again."""

    last_step: LastStep | None = None


class Report(JsonModel):
    """A worker's state, or a member's, summed up by its agent. Sent on change and as the heartbeat."""

    kind: Literal["report"] = "report"
    protocol: int = PROTOCOL_VERSION
    phase: Phase = "starting"
    generation: Count = 0  # the one that the phase refers to
    store_port: Port | None = None
    holds_state: bool = False
    is_main: bool = False
    stopping: bool = False
    progress: Progress | None = None
    last_checkpoint: Count | None = None  # its step
    resumed_from: Count | None = None  # from a main worker that came with no state: the step that it took up
    storage_problem: Notice | None = None  # from the main worker, for as long as it lasts
    drift: Text | None = None  # how a framework's training has left the plan
    resume_differs: Text | None = None  # how the script differs from the one that wrote the checkpoint
    overdue: Text | None = None  # where a worker stands, for as long as its step is far overdue
    cannot_connect: Text | None = None  # why its group keeps failing to form, for as long as it does
    preloading: bool = False  # a joiner that takes the state while the others train on in their old generation
    does_not_fit: Text | None = None  # what memory a sharded job lacks at this size, for as long as it waits
    divergence: Divergence | None = None
    outvoted: Count = 0  # how often this member's state differed from that of most workers
    handover: Handover | None = None  # never leaves the replica, like the next
    renames_on_success: tuple[tuple[str, str], ...] = ()  # complete the run, if the script exits with code 0
    resizes: tuple[Resize, ...] = Field(default=(), max_length=MAX_RECENT)
    notices: tuple[Notice, ...] = Field(default=(), max_length=MAX_RECENT)
    exit: Exit | None = None

    def updated(self, changes: "Report") -> "Report":
        """With those fields of `changes` that it was given when it was made."""
        return Report(**dict(self) | {name: getattr(changes, name) for name in changes.model_fields_set})


Message = Hello | Generation | Stop | Report
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def encode(message: Message) -> bytes:
    return message.model_dump_json().encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything that is not a message."""
    return _MESSAGE.validate_json(line)
