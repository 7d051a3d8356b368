"""The link of a process that was launched for one generation. Its agent is the replica's standby."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from steadystep.contract import env
from steadystep.contract.messages import Generation, Handover, Report
from steadystep.training.base.errors import GroupBroken
from steadystep.training.link.elastic import ElasticLink
from steadystep.training.link.reporter import log

_TRY_AGAIN = 75  # not 0, or a shell would go on to the commands that follow training
# gloo raises a plain RuntimeError, which starts with the place in its source.
_FROM_GLOO = re.compile(r"gloo/transport|Connection (closed|reset) by peer|Gloo connectFullMesh")


class RelaunchLink(ElasticLink):
    relaunches = True

    def __init__(self) -> None:
        report = Report.model_validate_json(os.environ[env.LAUNCH])
        self.last_step = report.handover.last_step if report.handover else None
        super().__init__(report.updated(Report(handover=None)))

    def wait_for_generation(self, after: int, seconds: float) -> Generation | None:
        """The first is the one that this process's env was made for, even if it has been replaced since."""
        newest = super().wait_for_generation(after, seconds)
        return newest if after else self.first_generation

    def leave(self) -> NoReturn:
        """Whether the replica leaves too is for the standby to say."""
        self.update(Report(handover=Handover(last_step=self.last_step)))
        sys.exit(_TRY_AGAIN)


def is_peer_error(error: BaseException) -> bool:
    from_gloo = isinstance(error, RuntimeError) and _FROM_GLOO.search(str(error)) is not None
    return from_gloo or isinstance(error, dist.DistError | GroupBroken)


def hand_over_on_peer_error(hand_over: Callable[[], object] | None = None) -> None:
    """If a lost peer ends the script, that is not its failure: call `hand_over`. A later call comes first."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not is_peer_error(error):
            show(kind, error, traceback)
            return
        log.warning("steadystep: lost the group: %.300s", error)
        with contextlib.suppress(SystemExit):
            (hand_over or _hand_over_nothing)()
        os._exit(1)  # a framework's clean-up may wait for the peer

    sys.excepthook = hook


def _hand_over_nothing() -> None:
    link = RelaunchLink()
    link.update(Report(phase="broken"))
    link.leave()
