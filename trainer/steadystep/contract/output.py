"""The names and formats in a job's output folder, other than the step log."""

from typing import Literal

from steadystep.contract.model import JsonModel
from steadystep.contract.settings import Experiment, SettingError

MODEL = "model.pt"
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
RUN = "run.json"
COMPLETED = "completed.json"

_DEFINING = {
    "samples": "spec.data.samples",
    "seed": "spec.data.seed",
    "global_batch_size": "spec.batch.globalSize",
    "drop_last": "spec.batch.dropLast",
    "epochs": "spec.duration.epochs",
    "steps": "spec.duration.steps",
    "learning_rate": "spec.learningRate",
    "reproducibility": "spec.reproducibility",
    "adaptive": "spec.batch.adaptive",
    "max_micro_batch_size": "spec.batch.maxMicroSize",
}


class RunInfo(JsonModel):
    """run.json: the experiment that the folder holds, with `samples` filled in."""

    version: Literal[1] = 1
    experiment: Experiment


class Manifest(JsonModel):
    version: Literal[1] = 1
    step: int
    experiment: Experiment
    sha256: dict[str, str]  # of each file beside the manifest


class Completion(JsonModel):
    """completed.json: written last, once the final checkpoint and model.pt are whole."""

    version: Literal[1] = 1
    step: int
    weights_sha256: str  # of model.pt's tensor bytes, in key order


def check_resumable(stored: Experiment, wanted: Experiment) -> None:
    """Refuse to continue a run as another experiment. Raises SettingError with both values."""
    for attribute, field in _DEFINING.items():
        before, now = getattr(stored, attribute), getattr(wanted, attribute)
        unknown_yet = attribute in ("samples", "max_micro_batch_size") and now is None
        free_to_change = attribute == "max_micro_batch_size" and not stored.bitwise
        if before != now and not unknown_yet and not free_to_change:
            raise SettingError(
                field,
                f"the output folder holds a run with {_describe(attribute, before)}, but this one has "
                f"{_describe(attribute, now)}. Use the same value, or another folder",
            )


def _describe(attribute: str, value: object) -> str:
    shown = value.model_dump_json(exclude_none=True) if isinstance(value, JsonModel) else value
    name = "a dataset length of" if attribute == "samples" else attribute
    return f"no {attribute}" if value is None else f"{name} {shown}"
