"""Takes what the workers report into a job's status. Pure."""

from dataclasses import replace

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import JobStatus, ResizeRecord
from steadystep_operator.coordination.coordinator import newest_progress
from steadystep_operator.kube.objects.jobs import Event
from steadystep_operator.kube.objects.times import timestamp
from steadystep_operator.kube.policy.conditions import with_condition
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.resizes import with_resize

STORAGE_HEALTHY = "StorageHealthy"
SCHEDULE_DRIFT = "ScheduleDrift"
_STORAGE_REASONS = (Reason.CHECKPOINT_FAILED, Reason.STEP_LOG_FAILED, Reason.STORAGE_NOT_SHARED)
_FAST_CHANGING = (
    "step",
    "total_steps",
    "samples",
    "learning_rate",
    "loss",
    "micro_batch_size",
    "accumulation_steps",
    "last_checkpoint",
    "global_batch_size",
    "noise_scale",
    "work_left",
    "seconds_left",
    "step_time",
)


def without_progress(status: JobStatus) -> JobStatus:
    """What is left is worth a write at once. Notices go with the progress, so that a pod cannot force writes."""
    internal = {**(status.internal or {}), "notices": None, "pace": None}
    return status.model_copy(update={**dict.fromkeys(_FAST_CHANGING), "internal": internal})


def with_figures_of(newest: JobStatus, saved: JobStatus) -> JobStatus:
    """The saved status, with the progress that has not been written yet."""
    return saved.model_copy(update={name: getattr(newest, name) for name in _FAST_CHANGING})


def with_progress(seen: Observation) -> Observation:
    # Only the group speaks for the job: a pod that has left it knows an older step.
    group = {name: member for name, member in seen.members.items() if name in seen.internal.roster.members}
    reports = [member.report for member in group.values() if member.report]
    status = seen.status
    if progress := newest_progress(group):
        has_stepped = progress.learning_rate is not None  # or the group has only just formed
        known = set(_FAST_CHANGING) if has_stepped else {"step", "total_steps"}
        figures = {name: value for name, value in progress if name in known}
        # A counter, to Prometheus: it must not fall when the job goes back to a checkpoint.
        status = status.model_copy(update={**figures, "samples": max(progress.samples, status.samples or 0)})
    if checkpoints := [report.last_checkpoint for report in reports if report.last_checkpoint is not None]:
        status = status.model_copy(update={"last_checkpoint": max(checkpoints)})

    resizes = {
        resize.generation: resize
        for report in reversed(reports)
        for resize in report.resizes
        if seen.internal.last_resize < resize.generation <= seen.internal.roster.number
    }
    for _, resize in sorted(resizes.items()):
        status = with_resize(status, ResizeRecord.model_validate({**resize.model_dump(), "time": timestamp(seen.now)}))
    return replace(
        seen,
        status=status,
        internal=seen.internal.model_copy(update={"last_resize": max(resizes, default=seen.internal.last_resize)}),
    )


def with_storage_health(seen: Observation) -> Observation:
    """The main worker's last word stands until another replaces it: through a pause, and an operator's restart."""
    words = [
        (member.running, report.generation, report.storage_problem)
        for name, member in seen.members.items()
        if name in seen.internal.roster.members and (report := member.report)
        # What a pod leaves behind when it ends has no room for a problem, so that clears none.
        if report.storage_problem or (report.is_main and (member.running or report.phase == "finished"))
    ]
    if not words:
        return seen
    *_, notice = max(words, key=lambda word: (word[0], word[1], word[2] is not None))
    why = Problem(Reason.NONE_REPORTED, "")
    if notice:
        why = Problem(notice.reason if notice.reason in _STORAGE_REASONS else Reason.STORAGE_FAILED, notice.message)
    return replace(seen, status=with_condition(seen.status, STORAGE_HEALTHY, notice is None, why, seen.now))


def storage_problem(status: JobStatus) -> Problem | None:
    health = status.condition(STORAGE_HEALTHY)
    return Problem(health.reason, health.message) if health and health.status == "False" else None


def with_drift(seen: Observation) -> Observation:
    """It stays, even through a restart: the steps that drifted have been made."""
    drift = next((member.report.drift for member in seen.seated if member.report and member.report.drift), None)
    if drift is None or seen.status.condition(SCHEDULE_DRIFT):
        return seen
    why = Problem(Reason.OFF_PLAN, drift)
    return replace(seen, status=with_condition(seen.status, SCHEDULE_DRIFT, True, why, seen.now))


def with_notices(seen: Observation) -> tuple[Observation, tuple[Event, ...]]:
    """The notices that have not been passed on yet, each once even if every worker gave it."""
    heard = {name: number for name, number in seen.internal.notices.items() if name in seen.members}
    events = []
    for name, member in seen.members.items():
        for notice in member.report.notices if member.report else ():
            if notice.number > heard.get(name, -1):
                heard[name] = notice.number
                events.append(Event(notice.reason, notice.message, warning=True))
    return replace(seen, internal=seen.internal.model_copy(update={"notices": heard})), tuple(dict.fromkeys(events))
