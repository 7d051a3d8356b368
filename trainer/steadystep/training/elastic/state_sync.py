"""Brings the members of a new group to one state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from steadystep.training.base.errors import GroupBroken, Refusal
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Tally
from steadystep.training.elastic.fingerprint import Fingerprint
from steadystep.training.elastic.state_transfer import TransferRoles, transfer
from steadystep.training.state.training_state import TrainingState


class WorkerSummary(BaseModel):
    """What a worker brings to a new group."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    fingerprint: str
    hardware: str
    step: int | None  # None without the job's state
    tally: Tally | None  # of that step
    holds_gradient: bool  # of the step after
    concluding: bool

    @property
    def steps_held(self) -> int:
        return -1 if self.step is None else self.step


class SyncResult(NamedTuple):
    missed: Tally | None  # a step that a peer applied and this worker still has to
    hardware: Sequence[str]  # of each worker, the one that the state came from first


def sync_state(
    group: Group, own: WorkerSummary, state: TrainingState, fingerprint: Fingerprint, resume: Callable[[], bool]
) -> SyncResult:
    """If nobody has the job's state, rank 0 calls `resume`, which says whether the run is already complete."""
    summaries = [WorkerSummary.model_validate_json(text) for text in group.gather_bytes(own.model_dump_json().encode())]
    source = max(range(group.size), key=lambda rank: summaries[rank].steps_held)
    ahead = summaries[source]
    _check_alike(group, summaries, source, fingerprint)

    def is_level(summary: WorkerSummary) -> bool:
        return summary.step is not None and summary.step == ahead.step

    def missed_one(summary: WorkerSummary) -> bool:
        return summary.holds_gradient and ahead.tally is not None and summary.steps_held + 1 == ahead.step

    if group.rank == source:
        state.spare.clear()
    if ahead.step is None and group.rank == source:
        state.concluding, state.is_current = resume(), True
    receivers = [r for r, other in enumerate(summaries) if r != source and not (is_level(other) or missed_one(other))]
    holders = [rank for rank, other in enumerate(summaries) if rank == source or is_level(other)]
    while receivers:
        # In waves, each of which helps to serve the next: or one worker would have to send to hundreds.
        wave = receivers[: len(holders) + 1]
        transfer(group, TransferRoles(source, holders, wave), state)
        holders, receivers = holders + wave, receivers[len(wave) :]
    return SyncResult(ahead.tally if missed_one(own) else None, [one.hardware for one in (ahead, *summaries)])


def _check_alike(group: Group, summaries: Sequence[WorkerSummary], source: int, fingerprint: Fingerprint) -> None:
    odd = [rank for rank, summary in enumerate(summaries) if summary.fingerprint != summaries[source].fingerprint]
    if not odd:
        return
    difference = fingerprint.explain(group, source, group.rank if group.rank in odd else odd[0])
    if summaries[source].step is None:
        raise Refusal(difference)
    # A job that is under way is not failed outright for one bad joiner: that costs it a retry.
    raise RuntimeError(difference) if group.rank in odd else GroupBroken(difference)
