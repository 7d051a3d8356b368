"""A job's phase, reason and conditions. Pure."""

from steadystep.contract.batch import exact_sizes
from steadystep.contract.messages import PROTOCOL_VERSION
from steadystep.contract.timeline import known_total_steps
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.names import JOB_LABEL
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import JobPhase, JobStatus
from steadystep_operator.coordination.membership import is_settled, training_finished
from steadystep_operator.kube.manifests.pod_template import output_path
from steadystep_operator.kube.objects.jobs import StoredJob
from steadystep_operator.kube.policy.conditions import clipped, with_condition
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.progress import storage_problem
from steadystep_operator.kube.policy.stall import stall

NO_CLAIM = Problem(
    Reason.NO_CLAIM, "without spec.checkpoint.claimName the output goes with the pods, and the job cannot be paused"
)
_CANNOT_PAUSE = Problem(
    Reason.CANNOT_PAUSE, "without spec.checkpoint.claimName a pause would lose the run, so it trains on"
)


def live_status(seen: Observation, grant: Grant) -> JobStatus:
    phase, problem = _phase(seen, grant), _problem(seen, grant)
    replicas = len(seen.seated)
    if not is_settled(seen.internal.roster, seen.members):
        replicas = min(replicas, seen.status.replicas or 0)  # joiners count once they train
    if training_finished(seen.members):
        replicas = seen.status.replicas or 0
    status = _described(seen, phase, problem).model_copy(
        update={"replicas": replicas, "world_size": replicas * seen.job.spec.workers_per_replica}
    )

    shortfall = seen.obstacle or _shortfall(seen, grant)
    granted = Problem(Reason.GRANTED if seen.wanted else Reason.NONE_WANTED, f"{grant.size} of {seen.wanted} replicas")
    state = Problem(phase, "")
    for kind, holds, why in (
        ("Allocated", grant.size >= seen.job.spec.min_replicas, (seen.wanted and shortfall) or granted),
        ("Running", replicas >= seen.job.spec.min_replicas, problem if phase == "Pending" and problem else state),
        ("Suspended", phase == "Suspended", state),
        ("Succeeded", False, state),
        ("Failed", False, state),
    ):
        status = with_condition(status, kind, holds, why, seen.now)
    return status


def final_status(seen: Observation, *, succeeded: bool) -> JobStatus:
    if succeeded:
        evidence = (
            "every pod exited with 0"
            if seen.job.spec.recreates
            else f"training finished at step {seen.status.step or 0}"
        )
        why = Problem(Reason.COMPLETED, evidence)
    else:
        failures = seen.internal.failures
        exhausted = Reason.OOM_KILLED if seen.internal.out_of_memory else Reason.BACKOFF_LIMIT_EXCEEDED
        why = Problem(Reason.CANNOT_RUN if failures.permanent else exhausted, failures.message)
    return _ended(_described(seen, "Succeeded" if succeeded else "Failed", why), why, seen.now)


def unreadable_status(stored: StoredJob, problem: Problem, now: float) -> JobStatus:
    """For a spec or a status that the operator cannot read. A job that has begun is left as it is."""
    status = stored.status.model_copy(
        update={
            "reason": problem.reason,
            "message": clipped(problem.message),
            "observed_generation": stored.generation,
        }
    )
    has_begun = stored.internal.next_serial or stored.unread_status is not None
    return status if has_begun else _ended(status.model_copy(update={"phase": "Failed"}), problem, now)


def _phase(seen: Observation, grant: Grant) -> JobPhase:
    roster, before = seen.internal.roster, seen.status.phase
    if training_finished(seen.members):
        return "Running"
    if not seen.seated:
        is_between_gangs = seen.internal.recreation is not None and grant.size > 0
        return "Resizing" if is_between_gangs else "Pending" if seen.wanted else "Suspended"
    if before and any(member.report is None for member in seen.seated):
        return before  # the operator has just started, and has not heard from everyone yet
    if not is_settled(roster, seen.members):
        return "Pending" if roster.cause == "start" else "Resizing"
    if roster.halt or len(roster.members) != grant.size:
        return "Resizing"
    return "Running" if grant.size >= seen.job.spec.min_replicas else "Pending"


def _problem(seen: Observation, grant: Grant) -> Problem | None:
    """The one thing that most holds the job back."""
    spec, internal = seen.job.spec, seen.internal
    if not spec.wanted_replicas:
        return None if seen.pausable else _CANNOT_PAUSE
    if training_finished(seen.members):
        return None
    if seen.obstacle:
        return seen.obstacle
    for name, pod in seen.pods.items():
        if pod.live and pod.problem:
            return Problem(pod.problem.reason, f"pod {name}: {pod.problem.message}")
    # Up to the moment at which the replacements train, so that a script that fails at once shows all along.
    reason = Reason.OOM_KILLED if internal.out_of_memory else Reason.BACK_OFF
    is_news = internal.failures.count > (seen.status.failures or 0)
    unreplaced = seen.status.reason == reason and len(seen.seated) < grant.size
    if is_news or unreplaced or seen.now < internal.failures.retry_at:
        count = f"failure {internal.failures.count} of {spec.backoff_limit} allowed"
        return Problem(reason, f"{count}: {internal.failures.message}")
    if problem := (storage_problem(seen.status) if seen.seated else None) or _newer_agent(seen) or stall(seen):
        return problem
    if grant.shortfall and internal.setbacks:
        setback = max(internal.setbacks.values(), key=lambda setback: setback.until)
        return Problem(setback.reason, setback.message)
    awaited = grant.size - len(seen.held) - len(grant.additions)
    if awaited > 0 and not grant.shortfall and len(seen.held) == len(seen.pods):
        return Problem(Reason.AWAITING_ROOM, f"{awaited} of its {grant.size} replicas start when other pods have gone")
    return _shortfall(seen, grant)


def _newer_agent(seen: Observation) -> Problem | None:
    for name, member in seen.members.items():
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
        return None
    spec, batch = seen.job.spec, seen.job.spec.batch.global_size
    is_inexact = spec.recreates and seen.wanted not in exact_sizes(batch, spec.workers_per_replica, seen.wanted)
    rule = f"; under Recreate the number of workers must divide spec.batch.globalSize, {batch}" if is_inexact else ""
    return Problem(Reason.INSUFFICIENT_CAPACITY, grant.shortfall + rule)


def _described(seen: Observation, phase: JobPhase, problem: Problem | None) -> JobStatus:
    job, claim = seen.job, seen.job.spec.checkpoint.claim_name
    status = seen.status.model_copy(
        update={
            "phase": phase,
            "reason": problem.reason if problem else None,
            "message": clipped(problem.message) if problem else None,
            "observed_generation": job.metadata.generation,
            "selector": f"{JOB_LABEL}={job.metadata.name}",
            "step": seen.status.step or 0,
            "total_steps": seen.status.total_steps or known_total_steps(job.spec.experiment()),
            "failures": seen.internal.failures.count,
            "output_path": output_path(job),
            "internal": seen.internal.saved(),
        }
    )
    why = Problem(Reason.ON_CLAIM, f"the output is in {output_path(job)} on the claim {claim}") if claim else NO_CLAIM
    return with_condition(status, "DurableOutput", claim is not None, why, seen.now)


def _ended(status: JobStatus, why: Problem, now: float) -> JobStatus:
    for kind in ("Allocated", "Running", "Suspended", "Succeeded", "Failed"):
        holds = kind == status.phase
        status = with_condition(status, kind, holds, why if holds else Problem(str(status.phase), ""), now)
    return status.model_copy(update={"replicas": 0})
