"""The lines of a pod's log, as a kubelet sends them and an output folder keeps them. Pure."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter

from steadystep_operator.cli.base.terminal import last_state

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d) ", re.ASCII)

Moment = tuple[float, int]  # whole Unix seconds, and nanoseconds
BY_TIME = attrgetter("moment")


@dataclass(frozen=True)
class Line:
    moment: Moment
    pod: str
    text: str


def has_time(raw: bytes) -> bool:
    return _STAMP.match(raw[:64].decode(errors="replace")) is not None


def read_lines(pod: str, stream: Iterable[bytes], after: Moment | None) -> Iterator[Line]:
    """A log can be resumed only from a whole second, so it may begin with lines that were seen before."""
    moment = after or (0, 0)
    for raw in stream:
        text = raw.decode(errors="replace")
        if stamp := _STAMP.match(text):  # a kubelet's own complaints have none
            with contextlib.suppress(ValueError):  # a damaged file may have no such date
                moment = datetime.fromisoformat(stamp[1] + stamp[3]).timestamp(), int((stamp[2] or "").ljust(9, "0"))
            text = text[stamp.end() :]
        if after is None or moment > after:
            after = None
            yield Line(moment, pod, last_state(text))


def after_given(kept: Iterable[Line], given: Sequence[Line]) -> Iterator[Line]:
    """The kept lines that follow the last ones from a pod's kubelet.

    An agent notes a line's time just before the kubelet does, so near the seam only the text can tell.
    """
    if not given:
        return iter(kept)
    seam = max(given[0].moment, (given[-1].moment[0] - 1, given[-1].moment[1]))
    return without_given((line for line in kept if line.moment > seam), [line for line in given if line.moment > seam])


def without_given(lines: Iterable[Line], given: Iterable[Line]) -> Iterator[Line]:
    unmatched = Counter(line.text for line in given)
    return (line for line in lines if not _takes(unmatched, line.text))


def _takes(unmatched: Counter[str], text: str) -> bool:
    if is_there := unmatched[text] > 0:
        unmatched[text] -= 1
    return is_there
