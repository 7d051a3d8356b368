"""Puts jobs into words. Pure."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from steadystep_operator.api.model import unix_time
from steadystep_operator.api.names import CODE_ANNOTATION
from steadystep_operator.api.reasons import SCRIPT_FAILURES, Problem, Reason, advice_for
from steadystep_operator.api.rules import IMMUTABLE
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.status import Condition, JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.base.terminal import columns, duration
from steadystep_operator.kube.objects.jobs import StoredJob
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.strategies import strategy_of
from steadystep_operator.plurals import count

_LABEL_WIDTH = 13
_TEXT_WIDTH = 87
_RECENT_RESIZES = 5
_OPERATOR_PATIENCE_SECONDS = 30
_STALE_SECONDS = 150  # two heartbeats of the operator, and the time in which a standby takes over
_TROUBLE = {
    **dict.fromkeys(("DurableOutput", "StorageHealthy"), "False"),
    **dict.fromkeys(("ProgressLost", Reason.SCHEDULE_DRIFT, Reason.RESUME_DIFFERS, Reason.FAULTY_NODE), "True"),
}


def describe_jobs(jobs: Sequence[StoredJob], namespace: str | None, now: float) -> Iterator[str]:
    """With no namespace, they are the whole cluster's."""
    if not jobs:
        yield f"There are no TrainingJobs in {f'the namespace {namespace}' if namespace else 'this cluster'}."
        return
    rows: list[tuple[str, ...]] = [("NAME", "PHASE", "REPLICAS", "STEP", "LOSS", "ETA", "AGE", "REASON")]
    for job in jobs:
        spec, status, problem = _spec(job), job.status, problem_of(job, now)
        rows.append(
            (
                job.ref.name,
                status.phase or "Pending",
                "-" if job.finished or not spec else f"{status.replicas or 0}/{spec.wanted_replicas}",
                "-" if _is_silent(job) else _steps(status),
                "-" if status.loss is None else f"{status.loss:.4g}",
                _time_left(status) or "-",
                duration(now - job.created),
                Reason.OPERATOR_AWAY if is_stale(job, now) else problem.reason if problem else "",
            )
        )
    if any(job.status.queue_position for job in jobs):
        places = ["QUEUE", *(str(job.status.queue_position or "-") for job in jobs)]
        rows = [(*row[:-1], place, row[-1]) for row, place in zip(rows, places, strict=True)]
    if namespace is None:
        rows = [
            (name, *row) for name, row in zip(["NAMESPACE", *(job.ref.namespace for job in jobs)], rows, strict=True)
        ]
    yield from columns(rows)


def describe_job(job: StoredJob, workers: Sequence[WorkerPod], now: float) -> Iterator[str]:
    spec, status = _spec(job), job.status
    yield from _field("Job", f"{job.ref.name} in {job.ref.namespace}, created {duration(now - job.created)} ago")
    if is_stale(job, now):
        age = duration(now - (unix_time(status.heartbeat_time) or now))
        yield from _field("Stale", f"the operator is away, so the phase and the figures below are {age} old")
    yield from _field("Phase", (status.phase or "Pending") + _size(job))
    if status.queue_position:
        yield from _field("Queue", f"place {status.queue_position} among the cluster's waiting jobs")
    yield from _field("Progress", "not reported under Recreate" if _is_silent(job) else _progress(status))
    if status.non_finite_steps:
        yield from _field("Skipped", f"{count(status.non_finite_steps, 'step')} whose loss or gradient was not finite")
    if spec:
        yield from _field("Batch", _batch(spec, status))
        yield from _field("Checkpoint", _checkpoint(job, spec))
    if workers:
        yield ""
        pods = [(one.name, one.node or "-", _state(job, one), duration(now - one.created)) for one in workers]
        yield from columns([("POD", "NODE", "STATE", "AGE"), *pods])
    if status.resizes:
        yield ""
        yield from _resizes(status, now)

    yield from pending_edits(job)
    if is_stale(job, now):
        yield from _trouble("Problem", Problem(Reason.OPERATOR_AWAY), Reason.OPERATOR_AWAY, job)
    problem = problem_of(job, now)
    if problem and not job.to_reopen:
        yield from _trouble("Problem", problem, problem.reason, job)
    told = {status.reason}
    for condition in status.conditions:
        is_made_up_for = condition.type == "ProgressLost" and status.phase == "Succeeded"
        if _is_trouble(condition) and condition.reason != status.reason and not is_made_up_for:
            topic = condition.type if condition.type == Reason.SCHEDULE_DRIFT else condition.reason
            told.add(topic)
            yield from _trouble("Warning", Problem(condition.reason, condition.message), topic, job)
    # The workers' own words, which say what to do.
    for warning in status.warnings:
        if warning.reason not in told:
            age = duration(now - (unix_time(warning.time) or now))
            yield ""
            yield from _field("Warning", f"{warning.reason}, {age} ago: {warning.message}".rstrip())


def is_stale(job: StoredJob, now: float) -> bool:
    """The operator writes nothing about a job that is paused, finished or unreadable."""
    written = unix_time(job.status.heartbeat_time)
    return bool(job.active and job.status.phase != "Suspended" and written and now - written > _STALE_SECONDS)


def pending_edits(job: StoredJob) -> Iterator[str]:
    status, spec = job.status, _spec(job)
    if job.to_reopen or status.observed_generation not in (None, job.generation):
        yield ""
        yield from _field("Pending", "the operator has not seen the last edit yet; if that lasts, it is away")
    elif spec and status.pending_edits:
        yield ""
        yield from _field("Pending", _wrapped(", ".join(f"spec.{path}" for path in status.pending_edits)))
        yield from _field("To apply", _advice(_how_to_apply(spec, status), job))


def _how_to_apply(spec: TrainingJobSpec, status: JobStatus) -> str:
    if status.phase == "Failed":
        return "Run `steadystep retry JOB`."
    if not spec.checkpoint.outlives_pods and (status.phase == "Succeeded" or not spec.recreates):
        return "Create another job: without storage, this one can be neither paused nor extended."
    if status.phase == "Succeeded":
        return "Raise `duration`, which runs the job again."
    return "Run `kubectl scale tj JOB --replicas 0`, wait for the phase Suspended, and scale the job back."


def _is_trouble(condition: Condition) -> bool:
    return _TROUBLE.get(condition.type) == condition.status or condition.reason == Reason.JOINER_TURNED_AWAY


def _spec(job: StoredJob) -> TrainingJobSpec | None:
    return job.job.spec if isinstance(job.job, TrainingJob) else None


def _is_silent(job: StoredJob) -> bool:
    return bool((spec := _spec(job)) and not strategy_of(spec).reports_progress)


def problem_of(job: StoredJob, now: float) -> Problem | None:
    status = job.status
    if status.phase is None and not status.reason and now - job.created > _OPERATOR_PATIENCE_SECONDS:
        return Problem(Reason.UNSEEN, "no operator has looked at this job")
    return Problem(status.reason, status.message or "") if status.reason and status.phase != "Succeeded" else None


def _size(job: StoredJob) -> str:
    spec = _spec(job)
    if job.finished or not spec or not spec.wanted_replicas:
        return ""
    minimum = f" (at least {spec.min_replicas})" if spec.min_replicas > 1 else ""
    return f", with {job.status.replicas or 0} of {count(spec.wanted_replicas, 'replica')}{minimum}"


def _steps(status: JobStatus) -> str:
    step, total = status.step or 0, status.total_steps
    return f"{step}/{total} ({step * 100 // total}%)" if total else str(step)


def _is_training(status: JobStatus) -> bool:
    return status.phase in ("Running", "Resizing")


def _time_left(status: JobStatus) -> str | None:
    return duration(status.seconds_left) if _is_training(status) and status.seconds_left is not None else None


def _progress(status: JobStatus) -> str:
    parts = [f"step {_steps(status)}"]
    if left := _time_left(status):
        parts.append(f"about {left} left")
    if status.loss is not None:
        parts.append(f"loss {status.loss:.4g}")
    if status.learning_rate is not None:
        parts.append(f"learning rate {status.learning_rate:.3g}")
    return ", ".join(parts)


def _batch(spec: TrainingJobSpec, status: JobStatus) -> str:
    text = f"{count(status.global_batch_size or spec.batch.global_size, 'sample')} in a step"
    if status.replicas and status.world_size:
        text += f", on {count(status.world_size, 'worker')}"
        if status.accumulation_steps and status.micro_batch_size:
            text += f"; accumulation {status.accumulation_steps}, micro-batches of up to {status.micro_batch_size}"
    return text if status.noise_scale is None else f"{text}; noise scale {status.noise_scale:,.0f}"


def _checkpoint(job: StoredJob, spec: TrainingJobSpec) -> str:
    status, claim = job.status, spec.checkpoint.claim_name
    text = "left to the script" if _is_silent(job) else "none yet"
    if status.last_checkpoint is not None:
        text = f"step {status.last_checkpoint}"
    if spec.checkpoint.uri:
        return f"{text}; output in {spec.checkpoint.uri}"
    return f"{text}; output in {status.output_path} on the claim {claim}" if claim and status.output_path else text


def _state(job: StoredJob, worker: WorkerPod) -> str:
    roster = job.internal.roster
    if worker.termination:
        ended = f"exited {worker.exit.code}" if worker.exit else "ended"
        return "out of memory" if worker.termination.out_of_memory else ended
    if worker.terminating or worker.name in roster.leavers or job.finished:
        return "leaving"
    if worker.problem:
        return worker.problem.reason
    if job.unread_status is not None:
        return "unknown"
    if worker.name in roster.members:
        return "training" if _is_training(job.status) else "waiting"
    return "warming up" if worker.endpoint else "starting"


def _resizes(status: JobStatus, now: float) -> Iterator[str]:
    recent = status.resizes[-_RECENT_RESIZES:]
    rows = [
        (
            f"{duration(now - (unix_time(one.time) or now))} ago",
            "-" if one.after_step is None else str(one.after_step),
            f"{one.from_world_size} -> {one.to_world_size}",
            one.cause,
            f"{one.pause_seconds:.2f} s",
        )
        for one in recent
    ]
    yield from columns([("RESIZED", "AFTER STEP", "WORKERS", "CAUSE", "PAUSE"), *rows])
    if (earlier := sum(status.resize_counts.values()) - len(recent)) > 0:
        yield f"and {count(earlier, 'earlier resize')}"


def _trouble(label: str, problem: Problem, topic: str, job: StoredJob) -> Iterator[str]:
    yield ""
    yield from _field(label, f"{problem.reason}: {problem.message}".rstrip(": \n"))
    yield from _field("What to do", _advice(_what_to_do(topic, problem.message, _spec(job)), job))


def _what_to_do(topic: str, message: str, spec: TrainingJobSpec | None) -> str:
    is_submitted = bool(spec and spec.template and CODE_ANNOTATION in spec.template.metadata.annotations)
    advice = advice_for(topic, is_submitted=is_submitted)
    # The workers' refusals begin with the field.
    fields = (rule.field for rule in IMMUTABLE if re.search(rf"\bspec\.{re.escape(rule.field)}[\w.]*: ", message))
    field = next(fields, None) if topic in SCRIPT_FAILURES else None
    if field is None or (field == "batch.maxMicroSize" and spec and spec.reproducibility != "Bitwise"):
        return advice
    again = "run `steadystep submit` with `--restart`" if is_submitted else "delete the job and create it again"
    remedy = f"`spec.{field}` cannot be edited. To change it, correct the job file, and {again}."
    return remedy if field == "startFrom" else f"{remedy} If it is right: {advice}"


def _advice(text: str, job: StoredJob) -> str:
    return _wrapped(text.replace("JOB", f"{job.ref.name} -n {job.ref.namespace}"))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _TEXT_WIDTH, break_on_hyphens=False, break_long_words=False)


def _field(label: str, text: str) -> Iterator[str]:
    """Every later line is indented, so that no message can look like a field."""
    for number, line in enumerate(text.split("\n")):
        yield f"{'' if number else label:<{_LABEL_WIDTH}}{line}".rstrip(" ")
