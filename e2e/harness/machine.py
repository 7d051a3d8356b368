"""This machine, as the place where images are built and a cluster runs."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from e2e.harness.locations import CACHE
from e2e.harness.programs import HarnessError, require


@contextmanager
def local_machine(*programs: str) -> Iterator[None]:
    """Checks that it has these programs, and keeps other runs of the harness out of the cache meanwhile."""
    if sys.platform != "linux" or os.geteuid() != 0:
        raise HarnessError("starting a cluster takes root on Linux; docs/development.md says how to use one you have")
    require(*programs)
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HarnessError(f"another `make e2e` or `make cluster` is using {CACHE}") from None
        yield
