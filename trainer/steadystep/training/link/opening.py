"""Opens the kind of link that this process was started with."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from steadystep.contract import env
from steadystep.contract.messages import MAX_TEXT, Exit, Report
from steadystep.contract.settings import SettingError
from steadystep.training.base.errors import NoGpu, Refusal, TurnedAway
from steadystep.training.link.base import FixedLink, Link
from steadystep.training.link.elastic import ElasticLink
from steadystep.training.link.relaunch import RelaunchLink


def open_link(seat: tuple[int, int] | None = None) -> Link:
    if env.LAUNCH in os.environ:
        return RelaunchLink()
    return ElasticLink() if env.AGENT in os.environ else FixedLink(seat)


@contextlib.contextmanager
def refusals_reported(link: Callable[[], Link | None] = lambda: None) -> Iterator[None]:
    """In a job, a refusal fails it at once and in plain words. Elsewhere it is an ordinary ValueError."""
    try:
        yield
    except (Refusal, SettingError) as refusal:
        if env.AGENT not in os.environ:
            raise
        print(f"steadystep: error: {refusal}", file=sys.stderr)
        (link() or open_link()).update(Report(exit=_ending(refusal)))
        raise SystemExit(2) from None


def _ending(refusal: Exception) -> Exit:
    message, alone = str(refusal)[:MAX_TEXT], isinstance(refusal, TurnedAway)
    if isinstance(refusal, NoGpu):
        return Exit(code=2, message=message, permanent=refusal.on_any_node, no_gpu=True)
    return Exit(code=2, message=message, permanent=not alone, turned_away=alone)
