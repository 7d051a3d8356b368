"""Says so when a job has lost every worker and must do steps again. Pure.

The step that was reached is saved as `lost_after`, with the roster. status.step cannot hold it: the workers' figures
are kept from one reconcile to the next, whether or not a write succeeds.
"""

from typing import NamedTuple

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.policy.observation import Observation, PodGroup


class ProgressLoss(NamedTuple):
    resumed: int  # the step that the job went back to
    problem: Problem


def lost_after(seen: Observation, after: PodGroup, step: int | None) -> int | None:
    """The step reached, from when a group has to start without any worker's state until it has loaded one."""
    waiting = seen.internal.lost_after if seen.internal.lost_after and _resumed_from(seen) is None else None
    if after.roster == seen.group.roster or after.roster.halt or any(member.holds_state for member in after.seated):
        return waiting
    return waiting or step or None


def progress_loss(seen: Observation) -> ProgressLoss | None:
    reached = seen.internal.lost_after
    if reached is None or (resumed := _resumed_from(seen)) is None or resumed >= reached:
        return None
    lost = f"every worker failed or was lost after step {reached}"
    if resumed:
        message = f"{lost}: resuming from the checkpoint of step {resumed}"
        return ProgressLoss(resumed, Problem(Reason.RESUMED_FROM_CHECKPOINT, message))
    lacking = "whole checkpoint" if seen.job.spec.checkpoint.outlives_pods else "claim"
    message = f"{lost} and there is no {lacking}: starting from step 1"
    return ProgressLoss(0, Problem(Reason.RESTARTED_FROM_ZERO, message))


def _resumed_from(seen: Observation) -> int | None:
    """Only the new group knows which checkpoint was whole. None until it has its state."""
    members = seen.group.members
    reports = [report for name in seen.group.roster.members if name in members and (report := members[name].report)]
    if told := [report.resumed_from for report in reports if report.resumed_from is not None]:
        return min(told)
    # The worker that resumed was lost before it was heard, and its successor does not know.
    if progress := next((report.progress for report in reports if report.is_main), None):
        saved = seen.status.last_checkpoint if seen.job.spec.checkpoint.outlives_pods else None
        return min(progress.step, saved or 0)
    return None
