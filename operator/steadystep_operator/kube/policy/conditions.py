"""Sets the conditions of a status. Pure."""

from steadystep_operator.api.model import timestamp
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.status import Condition, JobPhase, JobStatus

MAX_MESSAGE = 4000

Findings = dict[str, tuple[bool, Problem]]  # by a condition's type: whether it holds, and why


_NEEDS_AN_EDIT = (
    Reason.INVALID_COMMAND,
    Reason.INVALID_TEMPLATE,
    Reason.NO_IMAGE,
    Reason.UNKNOWN_TOPOLOGY_KEY,
    Reason.VOLUME_NOT_SHARED,
    Reason.KUEUE_UNUSABLE,
)


def health(phase: JobPhase, problem: Problem | None) -> Findings:
    """The three conditions by which Flux, and other tools that use kstatus, judge any resource."""
    why, state = problem or Problem(phase), Problem(phase)
    stalled = phase == "Failed" or (phase == "Pending" and why.reason in _NEEDS_AN_EDIT)
    reconciling, ready = phase == "Pending" and not stalled, phase not in ("Pending", "Failed")
    return {
        "Ready": (ready, state if ready else why),
        "Reconciling": (reconciling, why if reconciling else state),
        "Stalled": (stalled, why if stalled else state),
    }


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
