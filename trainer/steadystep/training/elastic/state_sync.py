"""Brings the members of a new group to one state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from steadystep.training.base.errors import GroupBroken, Refusal, TurnedAway
from steadystep.training.comm.group import Group
from steadystep.training.comm.message_tree import Invitation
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
    # With defaults, so that an older release's worker can be read, and told why it differs.
    left_loop: bool = False
    proven: bool = True  # it has been seen to compute what its peers do
    repeatable: bool = True
    mixed_hardware: bool = False
    goes_back_to: int | None = None  # it knows that the workers' states have differed since this step
    invitation: Invitation | None = None

    @property
    def trust(self) -> tuple[int, ...]:
        """The state comes from the worker with the most."""
        return (-1,) if self.step is None else (self.step, self.proven, not self.left_loop)


class SyncResult(NamedTuple):
    missed: Tally | None  # a step that a peer applied and this worker still has to
    summaries: Sequence[WorkerSummary]
    source: int
    joiners: Sequence[int]  # those that still have to prove themselves
    loaded: bool  # nobody had the state
    went_back: bool  # because their states differed


def sync_state(
    group: Group, own: WorkerSummary, state: TrainingState, fingerprint: Fingerprint, load: Callable[[int | None], None]
) -> SyncResult:
    """If nobody has the job's state, rank 0 calls `load`, with the step to go back to if there is one."""
    summaries = [WorkerSummary.model_validate_json(text) for text in group.gather_bytes(own.model_dump_json().encode())]
    goes_back_to = min((one.goes_back_to for one in summaries if one.goes_back_to is not None), default=None)
    if goes_back_to is not None:
        summaries, state.is_current = (
            [WorkerSummary.model_validate(dict(one) | {"step": None}) for one in summaries],
            False,
        )
    source = max(range(group.size), key=lambda rank: summaries[rank].trust)
    ahead = summaries[source]
    _check_alike(group, summaries, source, fingerprint)
    group.connect_tree([one.invitation for one in summaries])

    def is_level(summary: WorkerSummary) -> bool:
        return summary.step is not None and summary.step == ahead.step

    def missed_one(summary: WorkerSummary) -> bool:
        is_one_behind = summary.step is not None and summary.step + 1 == ahead.step
        return is_one_behind and summary.holds_gradient and ahead.tally is not None

    if group.rank == source:
        state.spare.clear()
    if ahead.step is None and group.rank == source:
        load(goes_back_to)
    receivers = [r for r, other in enumerate(summaries) if r != source and not (is_level(other) or missed_one(other))]
    holders = [rank for rank, other in enumerate(summaries) if rank == source or is_level(other)]
    joiners = [rank for rank, other in enumerate(summaries) if rank != source and not other.proven]
    while receivers:
        # In waves, each of which helps to serve the next: or one worker would have to send to hundreds.
        wave = receivers[: len(holders) + 1]
        transfer(group, TransferRoles(source, holders, wave), state)
        holders, receivers = holders + wave, receivers[len(wave) :]
    missed = ahead.tally if missed_one(summaries[group.rank]) else None
    return SyncResult(missed, summaries, source, joiners, loaded=ahead.step is None, went_back=goes_back_to is not None)


def _check_alike(group: Group, summaries: Sequence[WorkerSummary], source: int, fingerprint: Fingerprint) -> None:
    odd = [rank for rank, summary in enumerate(summaries) if summary.fingerprint != summaries[source].fingerprint]
    if not odd:
        return
    difference = fingerprint.explain(group, source, group.rank if group.rank in odd else odd[0])
    if summaries[source].step is None:
        raise Refusal(difference)
    raise TurnedAway(difference) if group.rank in odd else GroupBroken(difference)
