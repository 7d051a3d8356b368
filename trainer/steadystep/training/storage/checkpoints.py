"""The folders under checkpoints/."""

import hashlib
import io
import json
from typing import Any, BinaryIO, cast

import torch

from steadystep.contract.output import MANIFEST, UNFINISHED, Manifest
from steadystep.contract.settings import Experiment
from steadystep.store import Location, create_file, list_checkpoints
from steadystep.training.base.errors import Refusal
from steadystep.training.state.training_state import Snapshot
from steadystep.training.storage.fencing import Writer

_STATE = "state.pt"


class DamagedCheckpoint(Exception):
    """A checkpoint that is not what its manifest says."""


class _Digesting:
    """Passes bytes on to a file, so that they need not be read again for their checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest, self.flush = file, hashlib.sha256(), file.flush

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)


def write_checkpoint(
    writer: Writer, snapshot: Snapshot, experiment: Experiment, keep: int, *, unfinished: bool
) -> None:
    with writer.publishing(f"step-{snapshot['step']:08d}") as draft:
        with create_file(draft / _STATE) as file:
            save_tensors(snapshot, state := _Digesting(file))
        if unfinished:
            (draft / UNFINISHED).write_bytes(b"")
        manifest = Manifest(step=snapshot["step"], experiment=experiment, sha256={_STATE: state.digest.hexdigest()})
        with create_file(draft / MANIFEST) as file:
            file.write(manifest.model_dump_json(indent=2).encode())
    older = list(list_checkpoints(writer.folder).items())[keep:]
    for step, old in (*older, *list_checkpoints(writer.folder, unfinished=True).items()):
        if step != snapshot["step"]:
            writer.remove(old)


def save_tensors(value: Any, file: Any) -> None:
    try:
        torch.save(value, file)
    except RuntimeError as error:  # how torch reports a failed write
        raise OSError(str(error.__context__ or error)) from error


def read_checkpoint(path: Location) -> tuple[Manifest, Snapshot]:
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
    with (path / _STATE).open("rb") as file:
        return manifest, torch.load(file, map_location="cpu", weights_only=True)


def _sha256(path: Location) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()
