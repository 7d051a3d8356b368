"""Keeps the workers of a broken group from saving at once: each would fence the one before, and none would finish."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from steadystep.contract.timeouts import Timeouts
from steadystep.training.storage.fencing import FencedWriter, staging_folders

_HEARTBEAT = "rescuing"


@contextlib.contextmanager
def announced(writer: FencedWriter, timeouts: Timeouts) -> Iterator[None]:
    """Peers can see meanwhile that this worker is saving, and is alive."""
    path, done = writer.staging / _HEARTBEAT, threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            for number in itertools.count():
                path.write_text(str(number))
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


def await_rescuer(folder: Path, job_id: str, timeouts: Timeouts, is_wanted: Callable[[], bool]) -> bool:
    """Until no peer is saving, or it has fallen silent. False if this worker's save is no longer wanted."""
    last: dict[Path, str] = {}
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


def _heartbeats(folder: Path, job_id: str) -> dict[Path, str]:
    """Their contents, since a network file system may serve old times."""
    beats = {}
    for staging in staging_folders(folder, job_id):
        with contextlib.suppress(OSError):
            beats[staging] = (staging / _HEARTBEAT).read_text()
    return beats
