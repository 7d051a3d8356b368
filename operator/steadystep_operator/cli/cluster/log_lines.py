"""The lines of a pod's log, as a kubelet sends them. Pure."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from steadystep_operator.cli.base.terminal import last_state

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d) ", re.ASCII)

Moment = tuple[float, int]  # whole Unix seconds, and nanoseconds


@dataclass(frozen=True)
class Line:
    moment: Moment
    pod: str
    text: str


def read_lines(pod: str, stream: Iterable[bytes], after: Moment | None) -> Iterator[Line]:
    """A log can be resumed only from a whole second, so it may begin with lines that were seen before."""
    moment = after or (0, 0)
    for raw in stream:
        text = raw.decode(errors="replace")
        if stamp := _STAMP.match(text):  # a kubelet's own complaints have none
            moment = datetime.fromisoformat(stamp[1] + stamp[3]).timestamp(), int((stamp[2] or "").ljust(9, "0"))
            text = text[stamp.end() :]
        if after is None or moment > after:
            after = None
            yield Line(moment, pod, last_state(text))
