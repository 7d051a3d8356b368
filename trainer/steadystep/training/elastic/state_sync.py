"""Brings the members of a new group to one state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from steadystep.training.base.errors import GroupBroken, Refusal
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Tally
from steadystep.training.elastic.fingerprint import Blueprint
from steadystep.training.elastic.state_transfer import Roles, transfer
from steadystep.training.state.training_state import TrainingState


class Standing(BaseModel):
    """What a worker brings to a new group."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    blueprint: str
    hardware: str
    step: int | None  # None without the job's state
    tally: Tally | None  # of that step
    holds_gradient: bool  # of the step after
    concluding: bool  # training is over, and only the final save is left


@dataclass(frozen=True)
class Outcome:
    missed: Tally | None  # a step that a peer applied and this worker still has to
    concluding: bool
    source: int
    standings: Sequence[Standing]


def reconcile(
    group: Group, own: Standing, state: TrainingState, blueprint: Blueprint, resume: Callable[[], bool]
) -> Outcome:
    """If nobody has the job's state, rank 0 calls `resume`, which says whether the run is already complete."""
    standings = [Standing.model_validate_json(text) for text in group.gather_bytes(own.model_dump_json().encode())]
    source = max(range(group.size), key=lambda rank: _or_minus_one(standings[rank].step))
    ahead = standings[source]
    _check_alike(group, standings, source, blueprint)

    def is_level(standing: Standing) -> bool:
        return standing.step is not None and standing.step == ahead.step

    def missed_one(standing: Standing) -> bool:
        return standing.holds_gradient and ahead.tally is not None and _or_minus_one(standing.step) + 1 == ahead.step

    concluding = own.concluding
    if group.rank == source:
        state.spare.clear()
    if ahead.step is None and group.rank == source:
        concluding = resume()
        state.is_current = True
    receivers = [r for r, other in enumerate(standings) if r != source and not (is_level(other) or missed_one(other))]
    holders = [rank for rank, other in enumerate(standings) if rank == source or is_level(other)]
    while receivers:
        # In waves, each of which helps to serve the next: or one worker would have to send to hundreds.
        wave = receivers[: len(holders) + 1]
        concluding = transfer(group, Roles(source, holders, wave), state, concluding)
        holders, receivers = holders + wave, receivers[len(wave) :]
    return Outcome(ahead.tally if missed_one(own) else None, concluding, source, standings)


def _check_alike(group: Group, standings: Sequence[Standing], source: int, blueprint: Blueprint) -> None:
    odd = [rank for rank, standing in enumerate(standings) if standing.blueprint != standings[source].blueprint]
    if not odd:
        return
    difference = blueprint.explain(group, source, group.rank if group.rank in odd else odd[0])
    if standings[source].step is None:
        raise Refusal(difference)
    # A job that is under way is not failed outright for one bad joiner: that costs it a retry.
    raise RuntimeError(difference) if group.rank in odd else GroupBroken(difference)


def _or_minus_one(step: int | None) -> int:
    return -1 if step is None else step
