"""Notices a job whose pods are up and which finishes no step. It is only reported: the workers end a hang. Pure."""

from steadystep_operator.api.model import timestamp
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.objects.jobs import Pace
from steadystep_operator.kube.policy.observation import Observation

_LEAST_PATIENCE_SECONDS = 600
_PATIENCE_IN_SLOWEST_STEPS = 5


def next_pace(seen: Observation, step: int) -> Pace | None:
    pace = seen.internal.pace
    if not any(pod.live and pod.endpoint for pod in seen.group.pods.values()):
        return None
    if pace is None or step == pace.step:
        return pace or Pace(step=step, since=seen.now)
    seconds = (seen.now - pace.since) / (step - pace.step) if step > pace.step else 0  # going back is no step
    return Pace(step=step, since=seen.now, slowest_step_seconds=max(seconds, pace.slowest_step_seconds))


def stall_deadline(pace: Pace) -> float:
    return pace.since + max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_SLOWEST_STEPS * pace.slowest_step_seconds)


def stall(seen: Observation) -> Problem | None:
    pace, seated = seen.internal.pace, seen.group.seated
    if pace is None or seen.now < stall_deadline(pace):
        return None
    if seen.status.reason != Reason.NO_PROGRESS and any(member.report is None for member in seated):
        return None  # the operator has just started, and the job may have trained on while it was away
    where = f"it stands after step {pace.step}" if seated else "the script has not reached Run.train in enough pods"
    message = f"no step has finished since {timestamp(pace.since)}, though pods are running: {where}"
    return Problem(Reason.NO_PROGRESS, message)


def unconnected(seen: Observation) -> Problem | None:
    """The longest account is of a worker that knows the cause."""
    told = {m.name: m.report.cannot_connect for m in seen.group.seated if m.report and m.report.cannot_connect}
    name = max(told, key=lambda name: len(told[name]), default=None)
    return Problem(Reason.CANNOT_CONNECT, f"pod {name}: {told[name]}") if name else None


def too_small(seen: Observation) -> Problem | None:
    told = (member.report.does_not_fit for member in seen.group.seated if member.report)
    return next((Problem(Reason.STATE_DOES_NOT_FIT, text) for text in told if text), None)


def overdue(seen: Observation) -> Problem | None:
    for member in seen.group.seated:
        if member.report and member.report.overdue:
            return Problem(Reason.STEP_OVERDUE, f"pod {member.name}: {member.report.overdue}")
    return None
