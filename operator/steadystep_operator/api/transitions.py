"""Edits that depend on how far a job has come. These rules are in CEL alone, and see the whole job with its status."""

from typing import NamedTuple


class Transition(NamedTuple):
    field: str  # below spec
    message: str
    cel: str


def _status(field: str, otherwise: str) -> str:
    return f"(has(oldSelf.status) && has(oldSelf.status.{field}) ? oldSelf.status.{field} : {otherwise})"


def _attempt(job: str) -> str:
    return f"(has({job}.spec.attempt) ? {job}.spec.attempt : 1)"


def _length(duration: str) -> str:
    return f"(has({duration}.steps) ? {duration}.steps : {duration}.epochs)"


def _steps(duration: str) -> str:
    return f"(has({duration}.steps) ? {duration}.steps : {duration}.epochs * {_STEPS_PER_EPOCH})"


def _warmup(total: str) -> str:
    """A fraction rounds up. The factor takes away the error that makes 0.07 * 100 a little over 7."""
    return (
        f"(has({_RATE}.warmupFraction) && {_RATE}.warmupFraction > 0.0 ? "
        f"int({_RATE}.warmupFraction * double({total}) * (1.0 - 1e-15)) + 1 : "
        f"has({_RATE}.warmupSteps) ? {_RATE}.warmupSteps : 0)"
    )


_NEW, _OLD, _ACCEPTED = "self.spec.duration", "oldSelf.spec.duration", "oldSelf.status.acceptedDuration"
_RATE, _BATCH = "self.spec.learningRate", "self.spec.batch"
_PHASE, _STEP = _status("phase", "''"), _status("step", "0")
_RECREATES = "self.spec.resizeStrategy == 'Recreate'"
_SAME_UNIT = f"has({_NEW}.steps) == has({_OLD}.steps) && has({_NEW}.epochs) == has({_OLD}.epochs)"
_NOT_RAISED = f"!({_SAME_UNIT}) || {_length(_NEW)} <= {_length(_OLD)}"
_IS_FOLLOWED = f"(has(oldSelf.status) && has({_ACCEPTED}))"
# Under Recreate no step is reported, so any may have been made.
_HAS_STARTED = f"({_STEP} > 0 || {_PHASE} in ['Running', 'Resizing', 'Succeeded'] || ({_RECREATES} && {_PHASE} != ''))"
_STEPS_PER_EPOCH = (
    f"(has(self.spec.data.samples) ? "
    f"(self.spec.data.samples + ({_BATCH}.dropLast ? 0 : {_BATCH}.globalSize - 1)) / {_BATCH}.globalSize : "
    f"{_status('totalSteps', '0')} / {_ACCEPTED}.epochs)"
)
_DECAY_BEGINS = f"(has({_RATE}.decaySteps) ? shorter - {_RATE}.decaySteps : {_warmup('shorter')})"
# As check_resumable has it. CEL cannot name a value, but can go through a list of one.
_SAME_RATES = (
    f"[{_steps(_ACCEPTED)}].all(shorter, [{_steps(_NEW)}].all(longer, "
    f"[has({_BATCH}.adaptive) ? shorter : {_STEP}].all(made, made <= 1 || "
    f"({_warmup('shorter')} == {_warmup('longer')} && "
    f"({_RATE}.schedule == 'Constant' || {_RATE}.peak == {_RATE}.final || made <= {_DECAY_BEGINS} + 1)))))"
)

TRANSITIONS = (
    Transition(
        "attempt",
        "attempt can only be raised, and only on a job that has failed",
        f"{_attempt('self')} == {_attempt('oldSelf')} || "
        f"({_attempt('self')} > {_attempt('oldSelf')} && {_PHASE} == 'Failed')",
    ),
    Transition(
        "duration",
        "duration can only be raised, in the unit that it has, or on a failed job be set back to "
        "status.acceptedDuration; for any other length, create another job with startFrom",
        f"{_SAME_UNIT} && ({_length(_NEW)} >= {_length(_OLD)} || "
        f"({_PHASE} == 'Failed' && {_IS_FOLLOWED} && {_length(_NEW)} >= {_length(_ACCEPTED)}))",
    ),
    Transition(
        "duration",
        "duration cannot be raised before an operator of this release has read the job, and set "
        "status.acceptedDuration",
        f"{_NOT_RAISED} || {_PHASE} == '' || {_IS_FOLLOWED}",
    ),
    Transition(
        "duration",
        "duration cannot be raised once a job with neither checkpoint.claimName nor uri has started: new pods would "
        "lose the run",
        f"{_NOT_RAISED} || has(self.spec.checkpoint.claimName) || has(self.spec.checkpoint.uri) || !{_HAS_STARTED}",
    ),
    Transition(
        "duration",
        "under Recreate no step is reported, so duration can only be raised with the schedule Constant and no "
        "warmupFraction; otherwise create another job",
        f"{_NOT_RAISED} || !({_RECREATES} && {_HAS_STARTED}) || "
        f"(has({_RATE}) && {_RATE}.schedule == 'Constant' && !has({_RATE}.warmupFraction))",
    ),
    Transition(
        "duration",
        "in a longer run, steps that are already made would have had another learning rate; "
        "to go on from a checkpoint, create another job with startFrom",
        f"{_NOT_RAISED} || !has({_RATE}) || {_STEP} == 0 || !{_IS_FOLLOWED} || {_SAME_RATES}",
    ),
)
