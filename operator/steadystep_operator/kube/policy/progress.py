"""Takes what the workers report into a job's status. Pure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from steadystep.contract.messages import Progress
from steadystep_operator.api.model import timestamp
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import MAX_RESIZES, MAX_WARNINGS, JobStatus, ResizeRecord, WarningRecord
from steadystep_operator.coordination.coordinator import newest_progress
from steadystep_operator.kube.objects.jobs import Event
from steadystep_operator.kube.policy.conditions import Findings, updated_conditions
from steadystep_operator.kube.policy.faulty_nodes import faulty_node_problem
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.progress_loss import ProgressLoss

_STORAGE_HEALTHY = "StorageHealthy"
_STORAGE_REASONS = (Reason.CHECKPOINT_FAILED, Reason.STEP_LOG_FAILED, Reason.STORAGE_NOT_SHARED)
_BLANK = JobStatus()
_MAX_WARNING = 600  # characters: they are in every write of the status. The event has the rest


def with_figures(status: JobStatus, source: JobStatus | Progress, last_checkpoint: int | None) -> JobStatus:
    """The figures are the fields that change from step to step."""
    return replace(
        status,
        step=source.step,
        total_steps=source.total_steps,
        samples=source.samples,
        learning_rate=source.learning_rate,
        loss=source.loss,
        grad_norm=source.grad_norm,
        metrics=source.metrics,
        evaluation=source.evaluation,
        micro_batch_size=source.micro_batch_size,
        accumulation_steps=source.accumulation_steps,
        global_batch_size=source.global_batch_size,
        noise_scale=source.noise_scale,
        work_left=source.work_left,
        seconds_left=source.seconds_left,
        step_time=source.step_time,
        non_finite_steps=source.non_finite_steps,
        last_checkpoint=last_checkpoint,
    )


def without_progress(status: JobStatus) -> JobStatus:
    """What is left is worth a write at once. Notices go with the progress, so that a pod cannot force writes."""
    internal = {**(status.internal or {}), "notices": None, "pace": None}
    return replace(with_figures(status, _BLANK, None), warnings=[], internal=internal, queue_position=None)


def is_only_progress(old: JobStatus, new: JobStatus) -> bool:
    """Whether the change can wait for the next regular write. A pod may be overdue, and cease to be, at any rate."""
    if Reason.STEP_OVERDUE in (old.reason, new.reason):
        new = replace(new, reason=old.reason, message=old.message)
    return without_progress(old) == without_progress(new)


def reported_status(seen: Observation, loss: ProgressLoss | None) -> JobStatus:
    status, members = seen.status, seen.group.on_roster
    checkpoints = [member.report.last_checkpoint for member in members.values() if member.report]
    known = (loss.resumed or None) if loss else status.last_checkpoint
    checkpoint = max((step for step in checkpoints if step is not None), default=known)
    progress = newest_progress(members)
    # A group that has only just formed has no rate yet, and knows no more than where it stands.
    status = with_figures(status, progress if progress and progress.learning_rate is not None else status, checkpoint)
    if progress:
        status = replace(
            status,
            step=progress.step,
            total_steps=progress.total_steps or None,
            # Counters, to Prometheus: they must not fall when the job goes back to a checkpoint.
            samples=max(progress.samples, seen.status.samples or 0),
            non_finite_steps=max(progress.non_finite_steps, seen.status.non_finite_steps or 0),
        )

    findings: Findings = {"ProgressLost": (True, loss.problem)} if loss else {}
    findings |= _storage_health(seen) | _drift(seen) | _resume_differs(seen)
    if faulty := faulty_node_problem(seen.internal):
        findings[Reason.FAULTY_NODE] = True, faulty
    return replace(status, conditions=updated_conditions(status, findings, seen.now))


def with_resizes(status: JobStatus, resizes: Sequence[ResizeRecord]) -> JobStatus:
    counts = Counter(status.resize_counts) + Counter(str(resize.cause) for resize in resizes)
    return replace(status, resizes=[*status.resizes, *resizes][-MAX_RESIZES:], resize_counts=dict(counts))


def with_warnings(status: JobStatus, notices: Sequence[Event], now: float) -> JobStatus:
    """Events expire within hours, so the newest of each reason stays in status."""
    warnings = {warning.reason: warning for warning in status.warnings}
    for notice in notices:
        warnings.pop(notice.reason, None)
        warnings[notice.reason] = WarningRecord(
            reason=notice.reason, message=notice.message[:_MAX_WARNING], time=timestamp(now)
        )
    return replace(status, warnings=list(warnings.values())[-MAX_WARNINGS:])


def new_resizes(seen: Observation) -> list[ResizeRecord]:
    """Those that the workers have reported, and the status lacks. The earliest first."""
    resizes = {
        resize.generation: ResizeRecord(**resize.model_dump(), time=timestamp(seen.now))
        # Leavers too: in a move, the pod that reports the growth is off the roster by then.
        for member in reversed([*seen.group.members.values()])
        for resize in (member.report.resizes if member.report else ())
        if seen.internal.last_resize < resize.generation <= seen.group.roster.number
    }
    return [resizes[generation] for generation in sorted(resizes)]


def new_notices(seen: Observation) -> tuple[dict[str, int], tuple[Event, ...]]:
    """The number of each pod's newest, and those that are no events yet: each once, even if every worker gave it."""
    heard = {name: number for name, number in seen.internal.notices.items() if name in seen.group.members}
    events = []
    for name, member in seen.group.members.items():
        for notice in member.report.notices if member.report else ():
            if notice.number > heard.get(name, -1):
                heard[name] = notice.number
                events.append(Event(notice.reason, notice.message, warning=True))
    return heard, tuple(dict.fromkeys(events))


def storage_problem(status: JobStatus) -> Problem | None:
    health = status.condition(_STORAGE_HEALTHY)
    return Problem(health.reason, health.message) if health and health.status == "False" else None


def _storage_health(seen: Observation) -> Findings:
    """The main worker's last word stands until another replaces it: through a pause, and an operator's restart."""
    words = [
        (member.running, report.generation, report.storage_problem)
        for member in seen.group.on_roster.values()
        if (report := member.report)
        # What a pod leaves behind when it ends has no room for a problem, so that clears none.
        if report.storage_problem or (report.is_main and (member.running or report.phase == "finished"))
    ]
    if not words:
        return {}
    *_, notice = max(words, key=lambda word: (word[0], word[1], word[2] is not None))
    if notice is None:
        return {_STORAGE_HEALTHY: (True, Problem(Reason.NONE_REPORTED))}
    reason = notice.reason if notice.reason in _STORAGE_REASONS else Reason.STORAGE_FAILED
    return {_STORAGE_HEALTHY: (False, Problem(reason, notice.message))}


def _drift(seen: Observation) -> Findings:
    """It stays, even through a restart: the steps that drifted have been made."""
    drift = next((member.report.drift for member in seen.group.seated if member.report and member.report.drift), None)
    if drift is None or seen.status.condition(Reason.SCHEDULE_DRIFT):
        return {}
    return {Reason.SCHEDULE_DRIFT: (True, Problem(Reason.OFF_PLAN, drift))}


def _resume_differs(seen: Observation) -> Findings:
    """The first stays, as drift does: from there on, the run has been another experiment."""
    reports = (member.report for member in seen.group.on_roster.values() if member.report)
    how = next((report.resume_differs for report in reports if report.resume_differs), None)
    if how is None or seen.status.condition(Reason.RESUME_DIFFERS):
        return {}
    return {Reason.RESUME_DIFFERS: (True, Problem(Reason.RESUME_DIFFERS, how))}
