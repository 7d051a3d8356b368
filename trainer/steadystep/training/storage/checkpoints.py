"""The folders under checkpoints/."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import torch

from steadystep.contract.output import CHECKPOINTS, MANIFEST, UNFINISHED, Manifest, list_checkpoints
from steadystep.contract.settings import Experiment
from steadystep.training.base.errors import Refusal
from steadystep.training.state.training_state import Snapshot
from steadystep.training.storage.fencing import FencedWriter, durable_file

_STATE = "state.pt"


class DamagedCheckpoint(Exception):
    """A checkpoint that is not what its manifest says."""


def write_checkpoint(
    writer: FencedWriter, snapshot: Snapshot, experiment: Experiment, keep: int, *, unfinished: bool
) -> None:
    destination = writer.folder / CHECKPOINTS / f"step-{snapshot['step']:08d}"
    with writer.publishing(destination) as draft:
        draft.mkdir()
        save_tensors(snapshot, draft / _STATE)
        manifest = Manifest(step=snapshot["step"], experiment=experiment, sha256={_STATE: _sha256(draft / _STATE)})
        with durable_file(draft / MANIFEST) as file:
            file.write(manifest.model_dump_json(indent=2).encode())
        if unfinished:
            (draft / UNFINISHED).touch()
        writer.remove(destination)
    older = list(list_checkpoints(writer.folder).items())[keep:]
    for step, old in (*older, *list_checkpoints(writer.folder, unfinished=True).items()):
        if step != snapshot["step"]:
            writer.remove(old)


def save_tensors(value: Any, path: Path) -> None:
    try:
        with durable_file(path) as file:
            torch.save(value, file)
    except RuntimeError as error:  # how torch reports a failed write
        raise OSError(str(error.__context__ or error)) from error


def read_checkpoint(path: Path) -> tuple[Manifest, Snapshot]:
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > 1:
            raise Refusal(f"{path} has format version {version}. Upgrade steadystep to resume from it.")
        manifest = Manifest.model_validate(fields)
        if manifest.sha256.get(_STATE) != _sha256(path / _STATE):
            raise DamagedCheckpoint(f"{_STATE} does not match its checksum")
    except Refusal:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        # Any other OSError may pass, and must not cost a good checkpoint.
        raise DamagedCheckpoint(f"its {MANIFEST} or {_STATE} is missing or unreadable") from error
    return manifest, torch.load(path / _STATE, map_location="cpu", weights_only=True)


def set_aside(path: Path) -> Path:
    """Take a checkpoint out of use without deleting it."""
    return path.rename(path.with_name(f"unusable-{path.name}-{time.time_ns()}"))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
