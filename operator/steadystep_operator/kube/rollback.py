"""Says so when a job has lost every worker and must do steps again. Pure."""

from dataclasses import replace

from steadystep_operator.coordination.coordinator import newest_progress
from steadystep_operator.coordination.roster import Roster
from steadystep_operator.kube.conditions import with_condition
from steadystep_operator.kube.observation import Observation
from steadystep_operator.kube.problem import Event, Problem


def with_roster(seen: Observation, roster: Roster) -> tuple[Observation, tuple[Event, ...]]:
    """Take up a roster, and note whether it has to start without any worker's state."""
    is_new, reached = roster != seen.memory.roster, seen.memory.lost_after or seen.status.step
    if is_new:
        seen = replace(seen, memory=seen.memory.model_copy(update={"roster": roster, "regrouped_at": seen.now}))
    if not is_new or not reached or roster.halt or any(member.holds_state for member in seen.seated):
        return seen, ()
    if seen.job.spec.checkpoint.claim_name is None:
        return _rolled_back(seen, reached, 0)
    return replace(seen, memory=seen.memory.model_copy(update={"lost_after": reached})), ()


def with_resumption(seen: Observation) -> tuple[Observation, tuple[Event, ...]]:
    """Only the new group knows which checkpoint was whole."""
    reached = seen.memory.lost_after
    progress = newest_progress({member.name: member for member in seen.seated})
    if reached is None or progress is None:
        return seen, ()
    seen = replace(seen, memory=seen.memory.model_copy(update={"lost_after": None}))
    has_stepped = progress.learning_rate is not None
    loaded = max(member.report.last_checkpoint or 0 for member in seen.seated if member.report)
    resumed = min(progress.step, loaded) if has_stepped else progress.step
    return _rolled_back(seen, reached, resumed) if resumed < reached else (seen, ())


def _rolled_back(seen: Observation, reached: int, resumed: int) -> tuple[Observation, tuple[Event, ...]]:
    lost, status = f"every worker was lost after step {reached}", seen.status
    if resumed:
        why = Problem("ResumedFromCheckpoint", f"{lost}: resuming from the checkpoint of step {resumed}")
    else:
        lacking = "whole checkpoint" if seen.job.spec.checkpoint.claim_name else "claim"
        why = Problem("RestartedFromZero", f"{lost} and there is no {lacking}: starting from step 1")
        status = status.model_copy(update={"step": 0, "last_checkpoint": None})
    status = with_condition(status, "ProgressLost", True, why, seen.now)
    return replace(seen, status=status), (Event(why.reason, why.message, warning=True),)
