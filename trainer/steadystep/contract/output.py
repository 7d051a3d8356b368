"""The names and formats in a job's output folder, other than the step log."""

import math
import re
from collections.abc import Collection
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field

from steadystep.contract.model import JsonModel
from steadystep.contract.schedule import Schedule
from steadystep.contract.settings import Experiment, SettingError, StartFrom
from steadystep.contract.timeline import known_total_steps

MODEL = "model.pt"
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
RUN = "run.json"
COMPLETED = "completed.json"
ORDER = "order.bin"  # the weights or lengths that the data order depends on
LOGS = "logs"
LOG_HEADER = b"# steadystep log, version 1\n"  # each later line is a time, a space and the worker's text
UNFINISHED = "unfinished"  # marks a checkpoint from a loop's body that was left, until the script has ended cleanly
WRITERS = ".writers"
FROZEN_NAME = re.compile(r"frozen-[0-9a-f]{16}\.pt")

_LOG_NAME = re.compile(r"([0-9]{8}T[0-9.]{13}Z)_([a-z0-9-]+)_(0|[1-9][0-9]{0,3})_([0-9]{6}|[1-9][0-9]{6,15})\.log")

_DEFINING = {
    "order": "the script's data",
    "samples": "spec.data.samples",
    "seed": "spec.data.seed",
    "global_batch_size": "spec.batch.globalSize",
    "drop_last": "spec.batch.dropLast",
    "learning_rate": "spec.learningRate",
    "reproducibility": "spec.reproducibility",
    "adaptive": "spec.batch.adaptive",
    "max_micro_batch_size": "spec.batch.maxMicroSize",
}


class RunInfo(JsonModel):
    """run.json: the experiment that the folder holds, with `samples` filled in."""

    version: Literal[1] = 1
    experiment: Experiment
    origin: StartFrom | None = None  # of a branch, with `step` filled in
    id: str | None = None  # by which trackers know the run


class FrozenFile(JsonModel):
    """At the top of the folder: parameters that are not trained, which several checkpoints share."""

    sha256: str
    digests: tuple[str, ...]  # of its tensors, which are its keys too


class Best(JsonModel):
    """The best result so far, by the script's `keep_best`."""

    metric: str
    mode: str
    step: int
    value: float


class Manifest(JsonModel):
    version: Literal[1, 2, 3] = 1  # 2 if it has frozen files, which a reader of version 1 would miss; 3 if sharded
    step: int
    experiment: Experiment
    sha256: dict[str, str]  # of each file beside the manifest
    frozen: dict[Annotated[str, Field(pattern=f"^{FROZEN_NAME.pattern}$")], FrozenFile] = Field(default_factory=dict)
    best: Best | None = None


class Completion(JsonModel):
    """completed.json: written last, once the final checkpoint and model.pt are whole."""

    version: Literal[1] = 1
    step: int
    weights_sha256: str  # of model.pt's tensor bytes, in key order


class LogName(NamedTuple):
    """Of a file in logs/, which holds one part of one worker's output. The oldest sorts first."""

    began: str
    replica: str
    local_rank: int
    part: int  # from 1

    @classmethod
    def parse(cls, name: str) -> Self | None:
        found = _LOG_NAME.fullmatch(name)
        return cls(found[1], found[2], int(found[3]), int(found[4])) if found else None

    def __str__(self) -> str:
        return f"{self.began}_{self.replica}_{self.local_rank}_{self.part:06d}.log"


def check_resumable(stored: Experiment, wanted: Experiment, steps_made: int) -> None:
    """Refuse to continue a run as another experiment. Raises SettingError with both values."""
    _check_alike(stored, wanted, "the output folder holds", "another folder")
    filled_in = Experiment.model_validate(dict(wanted) | {"samples": stored.samples})
    before: float | None
    before, now = known_total_steps(stored), known_total_steps(filled_in)
    if before is None or now is None:  # a stream's epochs, which can only have a constant rate
        before, now = stored.epochs or math.inf, wanted.epochs or 0
        if now >= before:
            return
    elif before == now:
        return
    unit = "epochs" if wanted.epochs else "steps"
    lengths = f"the output folder holds a run with {_duration(stored)}, but this one has {_duration(wanted)}"
    if now < before:
        problem = "A run can only be made longer"
    elif wanted.learning_rate and _rates_differ(
        wanted, int(before), now, int(before) if wanted.adaptive else steps_made
    ):
        problem = "Steps that are already made would have had another learning rate"
    else:
        return
    advice = "Use the same value, or start a new run from a checkpoint with spec.startFrom"
    raise SettingError(f"spec.duration.{unit}", f"{lengths}. {problem}. {advice}")


def check_origin(stored: StartFrom | None, wanted: StartFrom | None) -> None:
    """Refuse to continue a run as a branch of another step, or with other steps left out."""
    if stored and wanted:
        if wanted.step in (None, stored.step) and set(wanted.skip_steps) == set(stored.skip_steps):
            return
    elif not wanted and not (stored and stored.skip_steps):
        return
    before, now = _describe("startFrom", stored), _describe("startFrom", wanted)
    problem = f"the output folder holds a run with {before}, but this one has {now}"
    raise SettingError("spec.startFrom", f"{problem}. Use the same value, or another folder")


def check_branch(source: Experiment, wanted: Experiment, step: int, skip_steps: Collection[int]) -> None:
    """Refuse a branch that would lose its place in the data, or not do what it is asked."""
    free = {name: getattr(wanted, name) for name in ("learning_rate", "reproducibility", "max_micro_batch_size")}
    _check_alike(Experiment.model_validate(dict(source) | free), wanted, "spec.startFrom names", "no startFrom")
    if (total := known_total_steps(wanted)) is None:
        return
    if total <= step:
        problem = f"the run ends at step {total} and starts from step {step}, so it has no step to make"
        raise SettingError("spec.duration", f"{problem}. A branch's duration counts its source's steps too")
    if (last := max(skip_steps, default=0)) > total:
        raise SettingError("spec.startFrom.skipSteps", f"step {last} comes after the run's last, which is {total}")


def _check_alike(stored: Experiment, wanted: Experiment, whose: str, alternative: str) -> None:
    for attribute, field in _DEFINING.items():
        before, now = getattr(stored, attribute), getattr(wanted, attribute)
        unknown_yet = attribute in ("samples", "max_micro_batch_size") and now is None
        free_to_change = attribute == "max_micro_batch_size" and not stored.bitwise
        if before != now and not unknown_yet and not free_to_change:
            raise SettingError(
                field,
                f"{whose} a run with {_describe(attribute, before)}, but this one has "
                f"{_describe(attribute, now)}. Use the same value, or {alternative}",
            )


def _rates_differ(experiment: Experiment, shorter: int, longer: int, steps_made: int) -> bool:
    """Two warm-ups part at once, and two decays never meet again. So the first steps and the last tell."""
    assert experiment.learning_rate is not None
    one, other = Schedule(experiment.learning_rate, shorter), Schedule(experiment.learning_rate, longer)
    return any(one.rate_after(k) != other.rate_after(k) for k in (0, 1, steps_made - 1) if 0 <= k < steps_made)


def _duration(experiment: Experiment) -> str:
    return f"epochs {experiment.epochs}" if experiment.epochs else f"steps {experiment.steps}"


def _describe(attribute: str, value: object) -> str:
    shown = value.model_dump_json(exclude_none=True) if isinstance(value, JsonModel) else value
    name = "a dataset length of" if attribute == "samples" else attribute
    return f"no {attribute}" if value is None else f"{name} {shown}"
