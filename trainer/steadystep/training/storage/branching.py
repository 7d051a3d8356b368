"""Takes up a checkpoint under another length or learning rate: to extend a run, or to branch from one."""

import contextlib
import math

from pydantic import ValidationError

from steadystep.contract.output import Manifest, check_branch
from steadystep.contract.settings import Experiment, SettingError, StartFrom
from steadystep.contract.steplog import StepRecord
from steadystep.contract.timeline import known_total_steps
from steadystep.store import Location, list_checkpoints, locate, open_step_log
from steadystep.store.missing import why_no_checkpoint
from steadystep.training.state.rescheduling import Rescheduler
from steadystep.training.state.training_state import Snapshot
from steadystep.training.storage.changed_settings import Warn, changes_a_rate, take_up_settings
from steadystep.training.storage.checkpoints import Reading
from steadystep.training.storage.tensor_files import DamagedCheckpoint

_BRANCH_INSTEAD = "To go on under another schedule, start a new job with spec.startFrom"


def extend(snapshot: Snapshot, folder: Location, rescheduler: Rescheduler) -> None:
    """For a longer run. The job's own schedule has been checked already, but not the script's."""
    if rescheduler.off_step:
        problem = "the script has a scheduler that does not move with each step, and may depend on the run's length"
        raise SettingError("spec.duration", f"{problem}, so the run cannot be made longer")
    if not rescheduler.has_scheduler:
        return
    if not rescheduler.follows_the_job and (step := _first_other_rate(folder, snapshot["step"], rescheduler)):
        problem = f"in a run of this length, the script's scheduler would have given step {step} another learning rate"
        raise SettingError("spec.duration", f"{problem}. {_BRANCH_INSTEAD}")
    _reschedule(snapshot, rescheduler)


def branch(source: StartFrom, experiment: Experiment, rescheduler: Rescheduler, read: Reading, warn: Warn) -> Snapshot:
    """Only reads the source."""
    folder = source_folder(source)
    manifest, snapshot = _read_source(source, read)
    check_branch(manifest.experiment, experiment, manifest.step, source.skip_steps)
    is_alike = known_total_steps(manifest.experiment) == known_total_steps(experiment)
    is_alike &= manifest.experiment.learning_rate == experiment.learning_rate
    # With no scheduler, only the first rate is the script's own: its body may have changed the later ones.
    through = manifest.step if rescheduler.has_scheduler and not experiment.adaptive else 1
    is_alike = is_alike and (rescheduler.follows_the_job or not _first_other_rate(folder, through, rescheduler))
    if rescheduler.off_step and (not is_alike or changes_a_rate(snapshot, rescheduler)):
        problem = "the script has a scheduler that does not move with each step, so it cannot be put at a step"
        raise SettingError("spec.startFrom", f"{problem}. Keep the source's duration and learning rate")
    had_schedule = manifest.experiment.learning_rate
    if not is_alike and (rescheduler.has_scheduler or had_schedule or _first_other_rate(folder, 1, rescheduler)):
        _reschedule(snapshot, rescheduler)
    else:
        take_up_settings(snapshot, rescheduler, progress_of(snapshot), warn, is_adaptive=bool(experiment.adaptive))
    evaluations = snapshot.get("evaluations", {}) | {"best": None}  # whose checkpoint stays with the source
    return snapshot | {"first_settings": rescheduler.first_settings, "evaluations": evaluations}


def source_folder(source: StartFrom) -> Location:
    return locate(source.path, "spec.startFrom.path")


def progress_of(snapshot: Snapshot) -> float:
    """Where the schedule stood."""
    progress: float = snapshot["parts"].get("adaptive batch", {"progress": snapshot["step"]})["progress"]
    return progress


def _read_source(source: StartFrom, read: Reading) -> tuple[Manifest, Snapshot]:
    try:
        checkpoints = list_checkpoints(source_folder(source))
    except (FileNotFoundError, PermissionError) as error:
        raise SettingError("spec.startFrom.path", f"{source.path} cannot be read: {error.strerror}") from None
    if not checkpoints:
        raise SettingError("spec.startFrom.path", why_no_checkpoint(source_folder(source)))
    step = max(checkpoints) if source.step is None else source.step
    if step not in checkpoints:
        steps = ", ".join(map(str, sorted(checkpoints)[-20:]))
        raise SettingError("spec.startFrom.step", f"{source.path} has no checkpoint of step {step}, but of {steps}")
    if (skipped := min(source.skip_steps, default=math.inf)) <= step:
        raise SettingError("spec.startFrom.skipSteps", f"step {skipped} is in the checkpoint of step {step} already")
    try:
        return read(checkpoints[step])
    except DamagedCheckpoint as damage:
        raise SettingError("spec.startFrom.step", f"{checkpoints[step]} is damaged: {damage}") from None


def _reschedule(snapshot: Snapshot, rescheduler: Rescheduler) -> None:
    rescheduler.reschedule(snapshot["parts"], progress_of(snapshot))


def _first_other_rate(folder: Location, through: int, rescheduler: Rescheduler) -> int | None:
    """The first step whose logged rate is not the one that this script gives it."""
    rates, step, rate = rescheduler.rates(), 0, math.nan
    with contextlib.suppress(FileNotFoundError), open_step_log(folder) as log:
        for line in log:
            with contextlib.suppress(ValidationError):  # a damaged line says nothing
                record = StepRecord.model_validate_json(line)
                while step < record.step <= through:
                    step, rate = step + 1, next(rates)
                if record.step == step and not math.isclose(record.lr, rate, rel_tol=1e-12):
                    return step
            if step >= through:
                break
    return None if step >= through else step + 1
