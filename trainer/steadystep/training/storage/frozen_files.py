"""The files that hold frozen parameters once for all of a run's checkpoints."""

import contextlib
import uuid
from collections.abc import Iterator

import torch
from pydantic import ValidationError

from steadystep.contract.output import CHECKPOINTS, FROZEN_NAME, MANIFEST, FrozenFile, Manifest
from steadystep.store import Location, ObjectPath, list_checkpoints
from steadystep.training.state.frozen import Frozen, put_back
from steadystep.training.state.training_state import Snapshot
from steadystep.training.storage.tensor_files import DamagedCheckpoint, load_checked, save_digested
from steadystep.training.storage.writers.fencing import Writer


def store_frozen(writer: Writer, snapshot: Snapshot) -> dict[str, FrozenFile]:
    """Takes them out of the snapshot. Returns the files that it needs, of which one may be new."""
    places, tensors = snapshot.get("frozen", ()), dict[str, torch.Tensor]()
    for part, key, digest in places:
        if (tensor := snapshot["parts"][part].pop(key, None)) is not None:
            tensors[digest] = tensor
    lacking, files = {digest for *_, digest in places}, {}
    for path in list_checkpoints(writer.folder).values() if places else ():
        for name, file in _files_of(path / MANIFEST).items():
            if lacking.intersection(file.digests) and (writer.folder / name).exists():
                lacking, files[name] = lacking.difference(file.digests), file
    if lacking - tensors.keys():
        raise FileNotFoundError(f"a file of frozen parameters has gone from {writer.folder}")
    if lacking:
        # A name is used once, so that a fenced writer's late deletion meets nothing of its successor's.
        with writer.creating(name := f"frozen-{uuid.uuid4().hex[:16]}.pt") as opened:
            sha256 = save_digested({digest: tensors[digest] for digest in sorted(lacking)}, opened)
        files[name] = FrozenFile(sha256=sha256, digests=tuple(sorted(lacking)))
    return files


def restore_frozen(folder: Location, manifest: Manifest, snapshot: Snapshot, own: Frozen) -> None:
    """Puts them back. A file is not read if the script has its tensors already."""
    places, stored = snapshot.get("frozen", ()), dict[str, torch.Tensor]()
    lacking = {place[2] for place in places if place not in own}
    for name, file in manifest.frozen.items():
        if lacking.intersection(file.digests):
            stored |= load_checked(folder / name, file.sha256)
    if lacking - stored.keys():
        raise DamagedCheckpoint(f"its {MANIFEST} names no file for a frozen parameter")
    put_back(snapshot, {place: own[place] if place in own else stored[place[2]] for place in places})


def remove_unused(writer: Writer) -> None:
    """A checkpoint that was set aside keeps its files too."""
    if files := [path for path in _files_in(writer.folder, "frozen-*") if FROZEN_NAME.fullmatch(path.name)]:
        manifests = (path for path in _files_in(writer.folder / CHECKPOINTS, "*/*") if path.name == MANIFEST)
        used = {name for manifest in manifests for name in _files_of(manifest)}
        for path in files:
            if path.name not in used:
                writer.remove(path)


def _files_in(folder: Location, pattern: str) -> Iterator[Location]:
    return iter(folder.objects()) if isinstance(folder, ObjectPath) else folder.glob(pattern)


def _files_of(manifest: Location) -> dict[str, FrozenFile]:
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return Manifest.model_validate_json(manifest.read_bytes()).frozen
    return {}
