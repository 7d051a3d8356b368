"""A job's phase, reason and conditions. Pure."""

from dataclasses import replace

from steadystep.contract.messages import PROTOCOL_VERSION
from steadystep.contract.timeline import known_total_steps
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.names import JOB_LABEL
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import JobPhase, JobStatus
from steadystep_operator.kube.manifests.pod_template import output_path, output_place
from steadystep_operator.kube.objects.jobs import StoredJob
from steadystep_operator.kube.policy.conditions import MAX_MESSAGE, Findings, health, updated_conditions
from steadystep_operator.kube.policy.joiners import turned_away_problem
from steadystep_operator.kube.policy.observation import Observation, PodGroup
from steadystep_operator.kube.policy.placement.kueue import queue_problem
from steadystep_operator.kube.policy.progress import storage_problem
from steadystep_operator.kube.policy.stall import overdue, stall, too_small, unconnected
from steadystep_operator.kube.policy.strategies import strategy_of

NO_CLAIM = Problem(
    Reason.NO_CLAIM,
    "without spec.checkpoint.claimName or uri the output goes with the pods, and the job cannot be paused",
)
_CANNOT_PAUSE = Problem(
    Reason.CANNOT_PAUSE, "without spec.checkpoint.claimName or uri a pause would lose the run, so it trains on"
)


def live_status(seen: Observation, grant: Grant) -> JobStatus:
    group, minimum = seen.group, seen.job.spec.min_replicas
    phase, problem, replicas = _phase(seen, grant), _problem(seen, grant), len(group.seated)
    if not group.settled:
        replicas = min(replicas, seen.status.replicas or 0)  # joiners count once they train
    if group.finished:
        replicas = seen.status.replicas or 0

    shortfall, state = seen.obstacle or _shortfall(seen, grant), Problem(phase)
    granted = Problem(
        Reason.GRANTED if group.wanted else Reason.NONE_WANTED, f"{grant.size} of {group.wanted} replicas"
    )
    findings = {
        "Allocated": (grant.size >= minimum, (group.wanted and shortfall) or granted),
        "Running": (replicas >= minimum, problem if phase == "Pending" and problem else state),
        "Suspended": (phase == "Suspended", state),
        "Succeeded": (False, state),
        "Failed": (False, state),
    }
    status = _described(seen, phase, problem, findings)
    place = grant.place if problem else None  # whatever the reason, or the queue would show a gap
    return replace(
        status, queue_position=place, replicas=replicas, world_size=replicas * group.spec.workers_per_replica
    )


def conclusion(seen: Observation, step: int) -> Problem | None:
    """Why the job is over, if it is."""
    failures = seen.internal.failures
    if evidence := strategy_of(seen.job.spec).success(seen.group, step):
        return Problem(Reason.COMPLETED, evidence)
    if not failures.exhausted(seen.job.spec.backoff_limit) or seen.group.finished:
        return None
    if failures.no_gpu:
        return Problem(Reason.NO_GPU, failures.message)
    accepted = seen.status.accepted_duration
    # The workers' refusal names the field, in every release.
    if accepted not in (None, seen.job.spec.duration) and "spec.duration" in failures.message:
        return Problem(Reason.EXTENSION_REFUSED, f"the run stays at a duration of {accepted}: {failures.message}")
    exhausted = Reason.OOM_KILLED if seen.internal.out_of_memory else Reason.BACKOFF_LIMIT_EXCEEDED
    return Problem(Reason.CANNOT_RUN if failures.permanent else exhausted, failures.message)


def final_status(seen: Observation, why: Problem) -> JobStatus:
    phase: JobPhase = "Succeeded" if why.reason == Reason.COMPLETED else "Failed"
    return replace(
        _described(seen, phase, why, _final_findings(phase, why)), replicas=0, world_size=0, queue_position=None
    )


def unreadable_status(stored: StoredJob, problem: Problem, now: float) -> JobStatus:
    """For a spec or a status that the operator cannot read. A job that has begun is left as it is."""
    message = problem.message[:MAX_MESSAGE]
    status = replace(stored.status, reason=problem.reason, message=message, observed_generation=stored.generation)
    if stored.internal.next_serial or stored.unread_status is not None:
        return status
    conditions = updated_conditions(status, _final_findings("Failed", problem) | health("Failed", problem), now)
    return replace(status, phase="Failed", conditions=conditions, replicas=0)


def _phase(seen: Observation, grant: Grant) -> JobPhase:
    group, roster, before = seen.group, seen.group.roster, seen.status.phase
    if group.finished:
        return "Running"
    if not group.seated:
        is_being_recreated = seen.internal.recreation is not None and grant.size > 0
        return "Resizing" if is_being_recreated else "Pending" if group.wanted else "Suspended"
    if before and any(member.report is None for member in group.seated):
        return before  # the operator has just started, and has not heard from everyone yet
    if not group.settled:
        return "Pending" if roster.cause == "start" else "Resizing"
    if roster.halt or len(roster.members) != grant.size:
        return "Resizing"
    return "Running" if grant.size >= seen.job.spec.min_replicas and not too_small(seen) else "Pending"


def _problem(seen: Observation, grant: Grant) -> Problem | None:
    """The one thing that most holds the job back."""
    spec, internal, group = seen.job.spec, seen.internal, seen.group
    if not spec.wanted_replicas:
        return None if group.pausable else _CANNOT_PAUSE
    if group.finished:
        return None
    if seen.obstacle:
        return seen.obstacle
    for name, pod in group.pods.items():
        if pod.live and pod.problem:
            return Problem(pod.problem.reason, f"pod {name}: {pod.problem.message}")
    # Up to the moment at which the replacements train, so that a script that fails at once shows all along.
    reason = Reason.OOM_KILLED if internal.out_of_memory else Reason.BACK_OFF
    reason = Reason.NO_GPU if internal.failures.no_gpu else reason
    is_news = internal.failures.count > (seen.status.failures or 0)
    unreplaced = seen.status.reason == reason and len(group.seated) < grant.size
    if is_news or unreplaced or seen.now < internal.failures.retry_at:
        count = f"failure {internal.failures.count} of {spec.backoff_limit} allowed"
        return Problem(reason, f"{count}: {internal.failures.message}")
    storage = storage_problem(seen.status) if group.seated else None
    if problem := strategy_of(spec).problem(seen):
        return problem
    if (
        problem := too_small(seen)
        or unconnected(seen)
        or overdue(seen)
        or storage
        or _newer_agent(group)
        or stall(seen)
    ):
        return problem
    # A node with no GPU is told of even if another has taken its place: nothing else would show it.
    if setbacks := [one for one in internal.setbacks.values() if grant.shortfall or one.reason == Reason.NO_GPU]:
        setback = max(setbacks, key=lambda setback: setback.until)
        return Problem(setback.reason, setback.message)
    if (refusals := internal.refusals) and refusals.caps and grant.shortfall:
        return Problem(Reason.UNSCHEDULABLE, f"the scheduler says: {refusals.message} The job {grant.shortfall}")
    if grant.probes:
        return Problem(Reason.AWAITING_ROOM, "the scheduler is asked whether its pods would fit, before room is made")
    awaited = grant.size - len(group.held) - len(grant.additions)
    if awaited > 0 and not grant.shortfall and len(group.held) == len(group.pods):
        return Problem(Reason.AWAITING_ROOM, f"{awaited} of its {grant.size} replicas start when other pods have gone")
    return _shortfall(seen, grant)


def _newer_agent(group: PodGroup) -> Problem | None:
    for name, member in group.members.items():
        if member.protocol > PROTOCOL_VERSION:
            versions = f"protocol {member.protocol}, and the operator knows only up to {PROTOCOL_VERSION}"
            return Problem(Reason.AGENT_TOO_NEW, f"pod {name}: the steadystep in its image speaks {versions}")
    return None


def _shortfall(seen: Observation, grant: Grant) -> Problem | None:
    if grant.shortfall and (before := seen.internal.preempted_from):
        shrunk = f"shrunk from {before} to {grant.size} for a job that is more urgent or has less than its share"
        change = shrunk if grant.size else "paused for a more urgent job, until there is room again"
        return Problem(Reason.PREEMPTED, f"{change}; it {grant.shortfall}")
    if not grant.shortfall:
        return queue_problem(seen) or _unshared_volume(seen) or turned_away_problem(seen)
    spec, wanted = seen.job.spec, seen.group.wanted
    sizes = strategy_of(spec).sizes(spec, wanted)
    rule = f"; under Recreate the number of workers must divide spec.batch.globalSize, {spec.batch.global_size}"
    message = grant.shortfall + ("" if sizes is None or wanted in sizes else rule)
    for claim in (one for one in seen.surroundings.volumes if one.is_for_one_node):
        message += f"; the claim {claim.name} is ReadWriteOnce, so all pods must be on one node"
    if classes := seen.surroundings.other_gpus:
        message += f"; GPUs are offered by Dynamic Resource Allocation, for a spec.deviceClassName of {classes}"
    return Problem(Reason.INSUFFICIENT_CAPACITY, message)


def _unshared_volume(seen: Observation) -> Problem | None:
    claim = next((one for one in seen.surroundings.volumes if one.is_for_one_pod), None)
    if claim is None or seen.group.wanted <= 1:
        return None
    return Problem(
        Reason.VOLUME_NOT_SHARED, f"the claim {claim.name} is ReadWriteOncePod, so the job can have only one pod"
    )


def _described(seen: Observation, phase: JobPhase, problem: Problem | None, findings: Findings) -> JobStatus:
    job, storage = seen.job, seen.job.spec.checkpoint
    kept = Problem(Reason.IN_OBJECT_STORE if storage.uri else Reason.ON_CLAIM, f"the output is in {output_place(job)}")
    durable = (True, kept) if storage.outlives_pods else (False, NO_CLAIM)
    status, planned = seen.status, known_total_steps(job.spec.experiment())
    if status.accepted_duration != job.spec.duration:  # the workers' figures are still of the shorter run
        status = replace(status, total_steps=planned or status.total_steps, work_left=None, seconds_left=None)
    return replace(
        status,
        phase=phase,
        reason=problem.reason if problem else None,
        message=problem.message[:MAX_MESSAGE] if problem else None,
        conditions=updated_conditions(
            seen.status, {"DurableOutput": durable, **findings, **health(phase, problem)}, seen.now
        ),
        observed_generation=job.metadata.generation,
        pending_edits=list(seen.pending_edits),
        selector=f"{JOB_LABEL}={job.metadata.name}",
        step=seen.status.step or 0,
        total_steps=status.total_steps or planned,
        failures=seen.internal.failures.count,
        output_path=output_path(job),
        internal=seen.internal.saved(),
    )


def _final_findings(phase: JobPhase, why: Problem) -> Findings:
    kinds = ("Allocated", "Running", "Suspended", "Succeeded", "Failed")
    return {kind: (True, why) if kind == phase else (False, Problem(phase)) for kind in kinds}
