"""Brings the members of a new group to one state."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from steadystep.training.base.errors import GroupBroken, Refusal, TurnedAway
from steadystep.training.comm.group import Group
from steadystep.training.comm.message_tree import Invitation
from steadystep.training.comm.vote import Tally
from steadystep.training.elastic.fingerprint import Fingerprint
from steadystep.training.elastic.routes import waves
from steadystep.training.elastic.state_transfer import Transfer
from steadystep.training.sharding.update import Decision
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
    trains_on: bool = False  # in its old group, and has come only to preload the joiners
    preloaded: bool = False
    held: tuple[int, ...] = ()  # under Optimizer: the parameters whose state it has
    decision: Decision | None = None  # and what it knows of the step after

    @property
    def trust(self) -> tuple[int, ...]:
        """The state comes from the worker with the most."""
        return (-1,) if self.step is None else (self.step, self.proven, not self.left_loop)


class Meeting(NamedTuple):
    """All summaries of a group, by rank."""

    summaries: Sequence[WorkerSummary]
    goes_back_to: int | None

    @property
    def source(self) -> int:
        return max(range(len(self.summaries)), key=lambda rank: self.summaries[rank].trust)

    @property
    def ahead(self) -> WorkerSummary:
        return self.summaries[self.source]

    @property
    def level(self) -> list[int]:
        """Those at the source's step."""
        step = self.ahead.step
        return [rank for rank, one in enumerate(self.summaries) if step is not None and one.step == step]

    @property
    def one_behind(self) -> list[int]:
        """Those that can still apply the source's last step themselves."""
        ahead = self.ahead
        ready = {rank: one.step for rank, one in enumerate(self.summaries) if one.holds_gradient and ahead.tally}
        return [rank for rank, step in ready.items() if step is not None and step + 1 == ahead.step]

    @property
    def receivers(self) -> list[int]:
        return sorted({*range(len(self.summaries))} - {self.source, *self.level, *self.one_behind})

    @property
    def unproven(self) -> list[int]:
        source = self.source
        return [rank for rank, one in enumerate(self.summaries) if rank != source and not one.proven]

    def going_back(self, to: int | None) -> "Meeting":
        """As if nobody had the state, and the job had to go back to a checkpoint no later than this step."""
        summaries = [WorkerSummary.model_validate(dict(one) | {"step": None}) for one in self.summaries]
        return Meeting(summaries, to)

    def preloading_roles(self) -> tuple[list[int], list[int]] | None:
        """The donors and the joiners. None on mixed hardware, whose updates would not agree."""
        if any(one.step is not None and not one.trains_on for one in self.summaries):
            raise GroupBroken("a member has lost its old group while the others train on in it")
        is_mixed = any(one.mixed_hardware or one.hardware != self.summaries[0].hardware for one in self.summaries)
        return None if is_mixed else (self.level, self.receivers)


def meet(group: Group, own: WorkerSummary, fingerprint: Fingerprint) -> Meeting:
    """Collective. Raises if the workers were not built alike."""
    summaries = [WorkerSummary.model_validate_json(text) for text in group.gather_bytes(own.model_dump_json().encode())]
    goes_back_to = min((one.goes_back_to for one in summaries if one.goes_back_to is not None), default=None)
    meeting = Meeting(summaries, None)
    meeting = meeting if goes_back_to is None else meeting.going_back(goes_back_to)
    _check_alike(group, meeting.summaries, meeting.source, fingerprint)
    group.connect_tree([one.invitation for one in summaries])
    return meeting


def sync_state(group: Group, meeting: Meeting, state: TrainingState, load: Callable[[int | None], None]) -> None:
    """Collective. If nobody has the job's state, rank 0 calls `load`, with the step to go back to if there is one."""
    source, receivers = meeting.source, meeting.receivers
    if group.rank == source:
        state.spare.clear()
    if meeting.ahead.step is None and group.rank == source:
        load(meeting.goes_back_to)
    transfer = Transfer(group, state, compares=any(meeting.summaries[rank].preloaded for rank in receivers))
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():  # with thousands of tensors, its passes would take as long as all the rest
            gc.disable()
            afterwards.callback(gc.enable)
        for wave in waves(source, meeting.level or [source], receivers):
            transfer.make(wave)


def _check_alike(group: Group, summaries: Sequence[WorkerSummary], source: int, fingerprint: Fingerprint) -> None:
    odd = [rank for rank, summary in enumerate(summaries) if summary.fingerprint != summaries[source].fingerprint]
    if not odd:
        return
    difference = fingerprint.explain(group, source, group.rank if group.rank in odd else odd[0])
    if summaries[source].step is None:
        raise Refusal(difference)
    raise TurnedAway(difference) if group.rank in odd else GroupBroken(difference)
