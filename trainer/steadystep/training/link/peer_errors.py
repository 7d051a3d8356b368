"""Under Relaunch, keeps the loss of a peer from counting as a failure of this worker's script."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from types import TracebackType

import torch.distributed as dist

from steadystep.contract.messages import Report
from steadystep.training.base.errors import GroupBroken
from steadystep.training.link.relaunch import RelaunchLink
from steadystep.training.link.reporter import log

# gloo raises a plain RuntimeError, which starts with the place in its source.
_FROM_GLOO = re.compile(r"gloo/transport|Connection (closed|reset) by peer|Gloo connectFullMesh")


def is_peer_error(error: BaseException) -> bool:
    from_gloo = isinstance(error, RuntimeError) and _FROM_GLOO.search(str(error)) is not None
    return from_gloo or isinstance(error, dist.DistError | GroupBroken)


def hand_over_on_peer_error(hand_over: Callable[[], object] | None = None) -> None:
    """If such an error ends the script, call `hand_over` in place of showing it. A later call comes first."""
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
