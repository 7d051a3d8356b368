"""The names and formats in a job's output folder, other than the step log."""

from typing import Literal

from steadystep.contract.model import JsonModel
from steadystep.contract.settings import Experiment

MODEL = "model.pt"
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
RUN = "run.json"
COMPLETED = "completed.json"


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
