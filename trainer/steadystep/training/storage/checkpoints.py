"""The folders under checkpoints/."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from steadystep.contract.output import MANIFEST, UNFINISHED, Best, Manifest
from steadystep.contract.settings import Experiment
from steadystep.store import Location, create_file, list_checkpoints
from steadystep.training.base.errors import Refusal
from steadystep.training.state.frozen import Frozen
from steadystep.training.state.training_state import Snapshot, without_shards
from steadystep.training.storage.frozen_files import remove_unused, restore_frozen, store_frozen
from steadystep.training.storage.stored_state import INDEX, StoredShards, StoredState, StoredWhole
from steadystep.training.storage.tensor_files import DamagedCheckpoint, check_file, load_checked, save_digested
from steadystep.training.storage.writers.fencing import Writer

_STATE = "state.pt"
_NEWEST_VERSION = 3

Reading = Callable[[Location], tuple[Manifest, Snapshot]]


@dataclass
class Draft:
    """A checkpoint that is being written. It is published with the checksums that are put here."""

    path: Location
    sha256: dict[str, str]


def write_checkpoint(
    writer: Writer, snapshot: Snapshot, experiment: Experiment, keep: int, *, unfinished: bool
) -> None:
    with (
        drafting(writer, snapshot, experiment, keep, unfinished=unfinished) as draft,
        create_file(draft.path / _STATE) as file,
    ):
        draft.sha256[_STATE] = save_digested(snapshot, file)


@contextlib.contextmanager
def drafting(
    writer: Writer, snapshot: Snapshot, experiment: Experiment, keep: int, *, unfinished: bool
) -> Iterator[Draft]:
    frozen, step = store_frozen(writer, snapshot), snapshot["step"]
    best = Best.model_validate_json(text) if (text := snapshot.get("evaluations", {}).get("best")) else None
    with writer.publishing(f"step-{step:08d}") as path:
        yield (draft := Draft(path, {}))
        if unfinished:
            (path / UNFINISHED).write_bytes(b"")
        version: Literal[1, 2, 3] = 3 if INDEX in draft.sha256 else 2 if frozen else 1
        manifest = Manifest(
            version=version, step=step, experiment=experiment, sha256=draft.sha256, frozen=frozen, best=best
        )
        with create_file(path / MANIFEST) as file:
            file.write(
                manifest.model_dump_json(
                    indent=2, exclude={name for name in ("frozen", "best") if not getattr(manifest, name)}
                ).encode()
            )
    older = [] if unfinished else list(list_checkpoints(writer.folder).items())[keep:]  # the best before may be needed
    for other, old in (*older, *list_checkpoints(writer.folder, unfinished=True).items()):
        if other not in (step, best and best.step):
            writer.remove(old)
    remove_unused(writer)


def read_checkpoint(
    path: Location, own: Frozen | None = None, *, sharded_weights: Collection[str] | None = None
) -> tuple[Manifest, Snapshot]:
    """`own` has the script's frozen parameters.

    With `sharded_weights`, the keys of those, it leaves out what each worker reads for itself from `stored_state`.
    """
    manifest = _read_manifest(path)
    if INDEX in manifest.sha256:
        for name, sha256 in manifest.sha256.items():
            check_file(path / name, sha256)
        with contextlib.ExitStack() as files:
            shards = StoredShards(path, files)
            snapshot = shards.snapshot(without=sharded_weights or (), with_optimizer=sharded_weights is None)
    else:
        snapshot = load_checked(path / _STATE, manifest.sha256.get(_STATE))
        restore_frozen(path.parent.parent, manifest, snapshot, own or {})
    return manifest, snapshot if sharded_weights is None else without_shards(snapshot, sharded_weights, str(path))


@contextlib.contextmanager
def stored_state(path: Location) -> Iterator[StoredState]:
    """Of a checkpoint that some worker has read, and so checked."""
    with contextlib.ExitStack() as files:
        is_sharded = INDEX in _read_manifest(path).sha256
        yield StoredShards(path, files) if is_sharded else StoredWhole(read_checkpoint(path)[1])


def read_weights(path: Location) -> dict[str, Any]:
    """The model's state_dict."""
    weights: dict[str, Any] = read_checkpoint(path, sharded_weights=())[1]["parts"]["model"]
    return weights


def _read_manifest(path: Location) -> Manifest:
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > _NEWEST_VERSION:
            raise Refusal(f"{path} has format version {version}. Upgrade steadystep to resume from it.")
        return Manifest.model_validate(fields)
    except Refusal:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise DamagedCheckpoint(f"its {MANIFEST} is missing or unreadable") from error
