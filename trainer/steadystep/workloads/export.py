"""What `steadystep export` runs: python -m steadystep.workloads.export CHECKPOINT_OR_MODEL FILE STEP."""

import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from steadystep.contract.output import MODEL
from steadystep.store import Location, locate
from steadystep.store.client import Conflict
from steadystep.training.base.errors import Refusal
from steadystep.training.storage.checkpoints import read_weights
from steadystep.training.storage.tensor_files import DamagedCheckpoint


def _weights(source: Location) -> Any:
    if source.name != MODEL:
        return read_weights(source)
    try:
        with source.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError):
        raise DamagedCheckpoint("torch cannot load it") from None


def export(source: Location, file: Path, step: str) -> None:
    tensors, stored = {}, set()
    for name, value in _weights(source).items():
        if not (isinstance(value, torch.Tensor) and value.layout == torch.strided):
            raise Refusal(f"the model's {name} is no dense tensor, so safetensors cannot hold it")
        # The format has no shared tensors, and the model must find each of its names.
        is_shared = (memory := value.untyped_storage().data_ptr()) in stored
        tensors[name] = (value.clone() if is_shared else value).contiguous()
        stored.add(memory)
    draft = file.with_name(f".{file.name}.draft")
    try:
        save_file(tensors, draft, {"format": "pt", "step": step})
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        export(locate(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    except DamagedCheckpoint as damage:
        sys.exit(f"{sys.argv[1]} is damaged: {damage}")
    except Refusal as refusal:
        sys.exit(str(refusal))
    except (ConnectionError, Conflict) as error:
        sys.exit(f"{sys.argv[1]} cannot be read: {error.strerror}")
    except (OSError, SafetensorError) as error:
        sys.exit(f"{sys.argv[2]} cannot be written: {error}")
