"""Picks up the run that an output folder holds."""

from pydantic import ValidationError

from steadystep.contract.output import (
    COMPLETED,
    RUN,
    Completion,
    Manifest,
    RunInfo,
    check_origin,
    check_resumable,
)
from steadystep.contract.settings import Experiment, StartFrom
from steadystep.store import Location, list_checkpoints
from steadystep.training.base.errors import Refusal
from steadystep.training.link.reporter import Reporter
from steadystep.training.state.training_state import Snapshot
from steadystep.training.storage.checkpoints import Reading
from steadystep.training.storage.step_log import last_logged_step
from steadystep.training.storage.tensor_files import DamagedCheckpoint
from steadystep.training.storage.writers.fencing import Writer


def check_folder(folder: Location, experiment: Experiment, source: StartFrom | None = None) -> StartFrom | None:
    """Refuse a folder that holds another experiment. Changes nothing. Returns the origin of the run in it."""
    try:
        stored = RunInfo.model_validate_json((folder / RUN).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None  # the checkpoint's manifest is checked too
    except ConnectionError:
        raise
    except OSError as error:
        raise Refusal(f"The output folder {folder} cannot be used: {error.strerror}.") from None
    if not (steps := [*list_checkpoints(folder), *filter(None, [last_logged_step(folder)])]):
        return None
    check_resumable(stored.experiment, experiment, max(steps))
    check_origin(stored.origin, source)
    return stored.origin


def stored_run_id(folder: Location) -> str | None:
    try:
        return RunInfo.model_validate_json((folder / RUN).read_bytes()).id
    except (FileNotFoundError, ValidationError):
        return None


def completed_step(folder: Location) -> int | None:
    try:
        return Completion.model_validate_json((folder / COMPLETED).read_bytes()).step
    except (FileNotFoundError, ValidationError):
        return None


def newest_checkpoint(
    writer: Writer, experiment: Experiment, reporter: Reporter, read: Reading, *, expects_one: bool
) -> tuple[Manifest, Snapshot] | None:
    folder = writer.folder
    logged, checkpoints = last_logged_step(folder), list_checkpoints(folder)
    for step in list_checkpoints(folder, unfinished=True):
        reporter.warn(
            "CheckpointUnfinished",
            f"Passing over the checkpoint of step {step}: the script left its loop there and did not end cleanly, "
            "so that step's body may not have run to its end.",
        )
    # One that the log does not reach is a last resort: resuming from it leaves a gap in the log.
    for step in sorted(checkpoints, key=lambda step: step > logged):
        try:
            manifest, snapshot = read(checkpoints[step])
        except DamagedCheckpoint as damage:
            kept = writer.set_aside(checkpoints[step])
            reporter.warn(
                "CheckpointDamaged", f"Passing over the checkpoint of step {step}: {damage}. It is in {kept}."
            )
            continue
        check_resumable(manifest.experiment, experiment, manifest.step)
        return manifest, snapshot
    if (logged or checkpoints) and expects_one:
        reporter.warn("StartingOver", f"{folder} has no whole checkpoint, so training starts again from step 1.")
    return None
