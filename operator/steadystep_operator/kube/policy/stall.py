"""Notices a job whose pods are up and which finishes no step. It is only reported: a step may just be long. Pure."""

from dataclasses import replace

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.objects.jobs import Pace
from steadystep_operator.kube.objects.times import timestamp
from steadystep_operator.kube.policy.observation import Observation

_LEAST_PATIENCE_SECONDS = 600
_PATIENCE_IN_SLOWEST_STEPS = 5


def with_pace(seen: Observation) -> Observation:
    pace, step = seen.internal.pace, seen.status.step or 0
    if not any(pod.live and pod.endpoint for pod in seen.pods.values()):
        pace = None
    elif pace is None:
        pace = Pace(step=step, since=seen.now)
    elif step != pace.step:
        seconds = (seen.now - pace.since) / max(1, step - pace.step)
        pace = Pace(step=step, since=seen.now, slowest_step_seconds=max(seconds, pace.slowest_step_seconds))
    return replace(seen, internal=seen.internal.model_copy(update={"pace": pace}))


def stall_deadline(pace: Pace) -> float:
    return pace.since + max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_SLOWEST_STEPS * pace.slowest_step_seconds)


def stall(seen: Observation) -> Problem | None:
    pace = seen.internal.pace
    if pace is None or seen.now < stall_deadline(pace):
        return None
    if seen.status.reason != Reason.NO_PROGRESS and any(member.report is None for member in seen.seated):
        return None  # the operator has just started, and the job may have trained on while it was away
    where = (
        f"it stands after step {pace.step}" if seen.seated else "the script has not reached Run.train in enough pods"
    )
    return Problem(
        Reason.NO_PROGRESS, f"no step has finished since {timestamp(pace.since)}, though pods are running: {where}"
    )
