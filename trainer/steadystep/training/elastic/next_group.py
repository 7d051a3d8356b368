"""A member's side of a grow that is prepared ahead: the next group is made, and its joiners preloaded, as it trains."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from steadystep.contract.messages import Generation
from steadystep.training.base.errors import GroupBroken
from steadystep.training.comm.group import Group
from steadystep.training.comm.vote import Readiness
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.preloading import WORTH_PRELOADING, Preload
from steadystep.training.link.base import Link


def is_worth_preparing(context: RunContext, link: Link, present: Generation, coming: Generation) -> bool:
    """A small model on the CPU joins sooner without. Leavers do not wait, unless others take their place."""
    old, new = present.members, coming.members
    is_plain = not (link.relaunches or coming.halt or present.hold_after or coming.hold_after is not None)
    is_slow = context.device.type == "cuda" or is_large(context)
    return is_plain and is_slow and bool(old & new) and not new < old


class NextGroup:
    def __init__(
        self, context: RunContext, present: Generation, generation: Generation, connect: Callable[[], Group] | None
    ) -> None:
        """A worker that has no seat in it has no way to `connect`."""
        self.generation, self._context = generation, context
        self._has_joiners = bool(generation.members - present.members)
        self._preloads = self._has_joiners and is_large(context) and not context.options.sharding
        self._preload: Preload | None = None
        self._group: Future[Group] | None = Future() if connect else None
        self._fault: GroupBroken | None = None
        if connect:
            threading.Thread(target=self._connect, args=(connect, self._group), daemon=True).start()

    @property
    def readiness(self) -> Readiness:
        """After a fault the member trains on as it is, until the coordinator has dealt with that."""
        if self._group is None:
            return Readiness.READY
        if self._fault and not self._has_joiners:
            return Readiness.NONE  # or nobody would tell it
        if self._fault or not self._group.done():
            return Readiness.WAITING
        has_more = self._preloads and (self._preload is None or self._preload.steps_left > 1)
        return Readiness.SENDING if has_more else Readiness.READY

    def send(self, meet: Callable[[Group], tuple[list[int], list[int]] | None]) -> None:
        """Collective. `meet` gives the donors and the joiners, or None if these would not keep level anyway."""
        if not (self._group and self._preloads):
            return
        try:
            group = self.take()
            self._preload = self._preload or Preload(self._context, group)
            if roles := meet(group):
                self._preload.send(*roles)
            else:
                self._preloads = False
        except GroupBroken as fault:
            self._fault = GroupBroken(str(fault))
            self.close()

    def take(self) -> Group:
        """Once it has been made. Raises GroupBroken."""
        assert self._group is not None
        if self._fault:
            raise self._fault
        return self._group.result()

    def close(self) -> None:
        if self._group:
            self._group.add_done_callback(lambda made: None if made.exception() else made.result().close())

    def _connect(self, connect: Callable[[], Group], made: Future[Group]) -> None:
        try:
            made.set_result(connect())
        except GroupBroken as fault:
            self._fault = fault
            made.set_exception(fault)


def is_large(context: RunContext) -> bool:
    return sum(one.nbytes for one in context.state.parameters if one.requires_grad) >= WORTH_PRELOADING
