"""Reads the workers' output that an output folder keeps."""

import heapq
import io
from collections.abc import Callable, Iterable, Iterator

from steadystep.contract.output import LOG_HEADER, LOGS, LogName
from steadystep_operator.cli.cluster.log_lines import BY_TIME, Line, read_lines
from steadystep_operator.cli.runs.source import Source, read_small


def kept_parts(source: Source) -> list[LogName]:
    """Oldest first."""
    return sorted(filter(None, (LogName.parse(name.removeprefix(f"{LOGS}/")) for name in source.files(LOGS))))


def read_kept(source: Source, parts: Iterable[LogName], warn: Callable[[str], None]) -> dict[str, Iterator[Line]]:
    """By replica. All is read at once, so that a pager does not keep a pod alive; a job's limit bounds it."""
    texts: dict[str, dict[int, list[bytes]]] = {}
    last: dict[tuple[str, int], int] = {}
    pruned: set[str] = set()
    for name in parts:
        text = read_small(source, f"{LOGS}/{name}") or b""  # pruned since it was listed, or only just made
        if not text.startswith(LOG_HEADER):
            if not LOG_HEADER.startswith(text):
                warn(f"passing over {LOGS}/{name}, which is damaged or of a later release")
            continue
        if name.part not in (1, last.get((name.replica, name.local_rank), 0) + 1):
            pruned.add(name.replica)
        last[name.replica, name.local_rank] = name.part
        whole_lines = text[len(LOG_HEADER) : text.rfind(b"\n") + 1]
        texts.setdefault(name.replica, {}).setdefault(name.local_rank, []).append(whole_lines)
    if pruned:
        warn(f"the earlier output of {', '.join(sorted(pruned))} is no longer kept")
    return {
        replica: heapq.merge(*(_lines(replica, own) for own in workers.values()), key=BY_TIME)
        for replica, workers in texts.items()
    }


def _lines(replica: str, texts: Iterable[bytes]) -> Iterator[Line]:
    return read_lines(replica, (line for text in texts for line in io.BytesIO(text)), None)
