"""The folders under checkpoints/."""

import json

from steadystep.contract.output import MANIFEST, UNFINISHED, Best, Manifest
from steadystep.contract.settings import Experiment
from steadystep.store import Location, create_file, list_checkpoints
from steadystep.training.base.errors import Refusal
from steadystep.training.state.frozen import Frozen
from steadystep.training.state.training_state import Snapshot
from steadystep.training.storage.frozen_files import remove_unused, restore_frozen, store_frozen
from steadystep.training.storage.tensor_files import DamagedCheckpoint, load_checked, save_digested
from steadystep.training.storage.writers.fencing import Writer

_STATE = "state.pt"
_NEWEST_VERSION = 2


def write_checkpoint(
    writer: Writer, snapshot: Snapshot, experiment: Experiment, keep: int, *, unfinished: bool
) -> None:
    frozen, step = store_frozen(writer, snapshot), snapshot["step"]
    best = Best.model_validate_json(text) if (text := snapshot.get("evaluations", {}).get("best")) else None
    with writer.publishing(f"step-{step:08d}") as draft:
        with create_file(draft / _STATE) as file:
            sha256 = {_STATE: save_digested(snapshot, file)}
        if unfinished:
            (draft / UNFINISHED).write_bytes(b"")
        manifest = Manifest(
            version=2 if frozen else 1, step=step, experiment=experiment, sha256=sha256, frozen=frozen, best=best
        )
        with create_file(draft / MANIFEST) as file:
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


def read_checkpoint(path: Location, own: Frozen | None = None) -> tuple[Manifest, Snapshot]:
    """`own` has the script's frozen parameters."""
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > _NEWEST_VERSION:
            raise Refusal(f"{path} has format version {version}. Upgrade steadystep to resume from it.")
        manifest = Manifest.model_validate(fields)
    except Refusal:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise DamagedCheckpoint(f"its {MANIFEST} is missing or unreadable") from error
    snapshot = load_checked(path / _STATE, manifest.sha256.get(_STATE))
    restore_frozen(path.parent.parent, manifest, snapshot, own or {})
    return manifest, snapshot
