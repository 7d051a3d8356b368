"""What submitting does to a job that exists already. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from steadystep_operator.api.model import Json
from steadystep_operator.api.reasons import Reason
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.submission.manifests import code_of
from steadystep_operator.kube.objects.jobs import StoredJob

_FAILING = (Reason.BACK_OFF, Reason.OOM_KILLED)
_RESTART = "--restart starts a new run in its place"


@dataclass(frozen=True)
class Course:
    action: Literal["edit", "retry", "replace"]
    cause: str = ""  # of a replacement, or of a change of code
    changes_code: bool = False  # of a run that has steps already


def choose(stored: StoredJob, wanted: TrainingJobSpec, refusal: str | None, files: str) -> Course:
    """`refusal` is the API server's, if it would not take `wanted` as an edit. `files` names those that differ."""
    name, status = stored.ref.name, stored.status
    if not isinstance(stored.job, TrainingJob):
        if status.phase == "Failed" and not has_steps(stored):
            return Course("replace", "its spec could not be run")
        raise UsageError(f"{name} cannot be edited: {stored.job.message}. {_RESTART}")
    spec = stored.job.spec
    if code_of(spec) and not code_of(wanted):
        raise UsageError(f"--workdir: required, since {name} was submitted with a folder. Without one, {_RESTART}")
    change = _change_of_program(spec, wanted, files)
    same_run: Literal["edit", "retry"] = "retry" if status.phase == "Failed" else "edit"
    if not (cause := change or refusal):
        return Course(same_run)

    stands_still = status.phase in ("Failed", "Suspended") or (status.reason in _FAILING and not status.replicas)
    has_succeeded = status.phase == "Succeeded" and stored.is_over
    if has_succeeded and _is_longer(wanted, spec):
        remedy = "To extend it, undo that, or list stray files in .gitignore. Or " if change and not refusal else ""
        raise UsageError(f"{name} cannot be extended to this spec.duration: {refusal or change}. {remedy}{_RESTART}")
    if has_succeeded or not has_steps(stored) or (stands_still and not _can_resume(stored, spec)):
        return Course("replace", cause)
    if refusal:
        raise UsageError(f"{name} cannot take this spec: {refusal}. {_RESTART}")
    if stands_still:
        return Course(same_run, cause, changes_code=True)
    pause = f"To go on from its checkpoint with the change, run `kubectl scale tj {name} --replicas 0 -n "
    then = "and submit again" if "replicas" in wanted.model_fields_set else "submit again, and scale it back"
    pause += f"{stored.ref.namespace}`, wait for the phase Suspended, {then}. Or "
    raise UsageError(f"{name} is under way, and {change}. {pause if spec.checkpoint.outlives_pods else ''}{_RESTART}")


def has_steps(stored: StoredJob) -> bool:
    """Under Recreate none is reported, so any pod may have made some."""
    recreates = isinstance(stored.job, TrainingJob) and stored.job.spec.recreates
    return bool(stored.status.step or (recreates and stored.internal.next_serial))


def check_output_is_free(stored: StoredJob, wanted: TrainingJobSpec) -> None:
    """A new job would otherwise resume the run that it is meant to replace."""
    if not isinstance(stored.job, TrainingJob) or not _can_resume(stored, stored.job.spec):
        return
    old, new = stored.job.spec.checkpoint, wanted.checkpoint
    holds = f"holds the earlier run of {stored.ref.name}, which a new run would resume"
    if new.uri and new.uri.rstrip("/") == stored.status.output_path:
        raise UsageError(f"spec.checkpoint.uri: {new.uri} {holds}. Name another")
    if new.path and new.claim_name == old.claim_name and str(PurePosixPath(new.path)) == stored.status.output_path:
        raise UsageError(
            f"spec.checkpoint.path: {new.path} {holds}. Name another, or none, so that each run gets its own"
        )


def with_size_kept(old: TrainingJobSpec, new: Json) -> Json:
    """A file that says nothing of the size undoes neither a scale nor a pause."""
    kept: Json = {"replicas": old.replicas and max(old.replicas, new.get("minReplicas", 1))}
    return kept | ({} if old.suspend is None else {"suspend": old.suspend}) | new


def how_to_resume(stored: StoredJob, old: TrainingJobSpec, new: TrainingJobSpec) -> Iterator[str]:
    """For a pause that the file leaves as it is."""
    name, stays = stored.ref.name, f"{stored.ref.name} stays paused, since the file has no"
    if not old.replicas and "replicas" not in new.model_fields_set:
        scale = f"kubectl scale tj {name} --replicas {new.min_replicas} -n {stored.ref.namespace}"
        yield f"{stays} spec.replicas. To go on: {scale}"
    if old.suspend and "suspend" not in new.model_fields_set:
        yield f"{stays} spec.suspend. To go on, submit it with `suspend: false`."


def merge_patch(old: Json, new: Json) -> Json:
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if value != old.get(key):
            both_mappings = isinstance(value, dict) and isinstance(old.get(key), dict)
            patch[key] = merge_patch(old[key], value) if both_mappings else value
    return patch


def edited_fields(old: TrainingJobSpec, new: TrainingJobSpec) -> Iterator[str]:
    """With the values of those that are plain, since the file may undo a `kubectl scale`."""
    before, after = old.model_dump(exclude={"attempt"}), new.model_dump(exclude={"attempt"})
    for name, value in after.items():
        if value != before[name]:
            yield f"spec.{name} from {before[name]} to {value}" if type(value) is int else f"spec.{name}"


def _can_resume(stored: StoredJob, spec: TrainingJobSpec) -> bool:
    is_saved = stored.status.last_checkpoint is not None or (spec.recreates and has_steps(stored))
    return is_saved and spec.checkpoint.outlives_pods


def _is_longer(new: TrainingJobSpec, old: TrainingJobSpec) -> bool:
    lengths = ((new.duration.steps, old.duration.steps), (new.duration.epochs, old.duration.epochs))
    return any(after and before and after > before for after, before in lengths)


def _change_of_program(old: TrainingJobSpec, new: TrainingJobSpec, files: str) -> str | None:
    if code_of(old) != code_of(new):
        return f"the code has changed ({files})" if files else "the code has changed"
    before, after = old.trainer_container(), new.trainer_container()
    for field, attribute in (("image", "image"), ("command", "argv"), ("env", "env")):
        if getattr(before, attribute) != getattr(after, attribute):
            return f"the trainer's {field} has changed"
    return None
