"""What an edit does to a job that has finished: it is noted as pending, or it opens the job again. Pure."""

from collections.abc import Iterable
from dataclasses import replace

from steadystep.contract.timeline import known_total_steps
from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.status import JobPhase, JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.failures import Failures
from steadystep_operator.coordination.roster import Roster
from steadystep_operator.kube.objects.jobs import InternalStatus, StoredJob
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.conditions import health, updated_conditions
from steadystep_operator.kube.policy.edits import digests_of, pending_edits


def resting_status(stored: StoredJob, now: float) -> JobStatus:
    # `kubectl wait` does not believe the conditions of an earlier generation.
    status = replace(stored.status, observed_generation=stored.generation)
    if not isinstance(stored.job, TrainingJob):
        return status
    if status.phase and not status.condition("Ready"):  # an earlier release has finished it
        findings = health(status.phase, Problem(status.reason or status.phase, status.message or ""))
        status = replace(status, world_size=0, conditions=updated_conditions(status, findings, now))
    spec = stored.job.spec
    if stored.internal.in_force:
        return replace(status, pending_edits=pending_edits(stored.internal, digests_of(spec)))
    # An earlier release has finished it, and kept no record of its spec.
    internal = replace(stored.internal, in_force=digests_of(spec))
    return replace(status, accepted_duration=spec.duration, internal=internal.saved())


def reopened_status(
    job: TrainingJob, status: JobStatus, internal: InternalStatus, pods: Iterable[WorkerPod], now: float
) -> JobStatus:
    """As after a pause, but with all of its retries, and with none of the pods that it has had so far."""
    serial = max([internal.next_serial, *(pod.serial + 1 for pod in pods)])
    internal = replace(
        internal,
        attempt=job.spec.attempt or 1,
        first_serial=serial,
        next_serial=serial,
        roster=Roster(internal.roster.number),  # fencing needs the generations to count on
        failures=Failures(),
        out_of_memory=False,
        pace=None,
        waiting_since=None,
        preempted_from=None,
        recreation=None,
        turned_away=None,
        refusals=None,
        proof=None,
    )
    phase: JobPhase = "Pending"
    findings = dict.fromkeys(("Allocated", "Running", "Suspended", "Succeeded", "Failed"), (False, Problem(phase)))
    return replace(
        status,
        phase=phase,
        reason=None,
        message=None,
        conditions=updated_conditions(status, findings | health(phase, None), now),
        observed_generation=job.metadata.generation,
        pending_edits=[],
        failures=0,
        total_steps=known_total_steps(job.spec.experiment()) or status.total_steps,
        work_left=None,
        seconds_left=None,
        internal=internal.saved(),
    )
