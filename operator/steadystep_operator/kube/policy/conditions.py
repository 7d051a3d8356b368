"""Sets one condition of a status. Pure."""

from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.status import Condition, JobStatus
from steadystep_operator.kube.objects.times import timestamp

_MAX_MESSAGE = 4000


def with_condition(status: JobStatus, kind: str, holds: bool, why: Problem, now: float) -> JobStatus:
    conditions = {condition.type: condition for condition in status.conditions}
    before = conditions.get(kind)
    unchanged = before is not None and before.status == str(holds)
    conditions[kind] = Condition(
        type=kind,
        status="True" if holds else "False",
        reason=why.reason,
        message=clipped(why.message),
        last_transition_time=before.last_transition_time if before and unchanged else timestamp(now),
    )
    return status.model_copy(update={"conditions": list(conditions.values())})


def clipped(message: str) -> str:
    return message[:_MAX_MESSAGE]
