"""Says so when a job has lost every worker and must do steps again. Pure.

The step that was reached is saved in the job's memory, with the roster. status.step cannot hold it: the workers'
figures are kept from pass to pass, whether or not a write succeeds.
"""

from dataclasses import replace

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.coordination.roster import Roster
from steadystep_operator.kube.objects.jobs import Event
from steadystep_operator.kube.policy.conditions import with_condition
from steadystep_operator.kube.policy.observation import Observation


def with_roster(seen: Observation, roster: Roster) -> Observation:
    """Take up a roster, and note the step reached if it has to start without any worker's state."""
    if roster == seen.internal.roster:
        return seen
    seen = replace(seen, internal=seen.internal.model_copy(update={"roster": roster, "regrouped_at": seen.now}))
    reached = seen.internal.lost_after or seen.status.step
    if not reached or roster.halt or any(member.holds_state for member in seen.seated):
        return seen
    return replace(seen, internal=seen.internal.model_copy(update={"lost_after": reached}))


def with_resumption(seen: Observation) -> tuple[Observation, tuple[Event, ...]]:
    """Only the new group knows which checkpoint was whole."""
    reached = seen.internal.lost_after
    if reached is None or (resumed := _resumed_from(seen)) is None:
        return seen, ()
    seen = replace(seen, internal=seen.internal.model_copy(update={"lost_after": None}))
    if resumed >= reached:
        return seen, ()

    lost = f"every worker was lost after step {reached}"
    if resumed:
        why = Problem(Reason.RESUMED_FROM_CHECKPOINT, f"{lost}: resuming from the checkpoint of step {resumed}")
    else:
        lacking = "whole checkpoint" if seen.job.spec.checkpoint.claim_name else "claim"
        why = Problem(Reason.RESTARTED_FROM_ZERO, f"{lost} and there is no {lacking}: starting from step 1")
    status = seen.status.model_copy(update={"last_checkpoint": resumed or None})
    status = with_condition(status, "ProgressLost", True, why, seen.now)
    return replace(seen, status=status), (Event(why.reason, why.message, warning=True),)


def _resumed_from(seen: Observation) -> int | None:
    """None until the new group has its state."""
    group = (seen.members[name] for name in seen.internal.roster.members if name in seen.members)
    reports = [member.report for member in group if member.report]
    if told := [report.resumed_from for report in reports if report.resumed_from is not None]:
        return min(told)
    # The worker that resumed was lost before it was heard, and its successor does not know.
    if progress := next((report.progress for report in reports if report.is_main), None):
        saved = seen.status.last_checkpoint if seen.job.spec.checkpoint.claim_name else None
        return min(progress.step, saved or 0)
    return None
