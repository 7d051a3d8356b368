"""Keeps the workers of a broken group from saving at once: each would fence the one before, and none would finish."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from steadystep.contract.output import WRITERS
from steadystep.contract.timeouts import Timeouts
from steadystep.store import Location
from steadystep.store.index import read_index
from steadystep.training.storage.writers.fencing import Writer

_HEARTBEAT = "rescuing"


@contextlib.contextmanager
def announced(writer: Writer, timeouts: Timeouts) -> Iterator[None]:
    """Peers can see meanwhile that this worker is saving, and is alive."""
    path, done = writer.staging / _HEARTBEAT, threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            for number in itertools.count():
                path.write_bytes(b"%d" % number)
                if done.wait(timeouts.heartbeat):
                    break
            path.unlink()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(timeouts.heartbeat)


def await_rescuer(folder: Location, job_id: str, timeouts: Timeouts, is_wanted: Callable[[], bool]) -> bool:
    """Until no peer is saving, or it has fallen silent. False if this worker's save is no longer wanted."""
    last: dict[Location, bytes] = {}
    since = time.monotonic()
    while beats := _heartbeats(folder, job_id):
        if beats != last:
            last, since = beats, time.monotonic()
        if not is_wanted():
            return False
        if time.monotonic() - since > timeouts.silence:
            break
        time.sleep(timeouts.heartbeat / 10)
    return True


def staging_folders(folder: Location, job_id: str) -> list[Location]:
    """Lists, and does not look a name up: a network file system may remember that a name was missing."""
    if isinstance(folder, Path):
        return list((folder / WRITERS).glob(f"{job_id}.*"))
    index, _ = read_index(folder)
    return [folder / WRITERS / index.writer] if index and index.job == job_id else []


def _heartbeats(folder: Location, job_id: str) -> dict[Location, bytes]:
    """Their contents, since a network file system may serve old times."""
    beats = {}
    for staging in staging_folders(folder, job_id):
        with contextlib.suppress(OSError):
            beats[staging] = (staging / _HEARTBEAT).read_bytes()
    return beats
