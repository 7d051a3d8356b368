"""Sets the conditions of a status. Pure."""

from steadystep_operator.api.model import timestamp
from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.status import Condition, JobStatus

MAX_MESSAGE = 4000

Findings = dict[str, tuple[bool, Problem]]  # by a condition's type: whether it holds, and why


def updated_conditions(status: JobStatus, findings: Findings, now: float) -> list[Condition]:
    """The others stay as they are, and so does the time of each that holds as it did."""
    conditions = {condition.type: condition for condition in status.conditions}
    for kind, (holds, why) in findings.items():
        before = conditions.get(kind)
        since = before.last_transition_time if before and before.status == str(holds) else timestamp(now)
        conditions[kind] = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=why.reason,
            message=why.message[:MAX_MESSAGE],
            last_transition_time=since,
        )
    return list(conditions.values())
