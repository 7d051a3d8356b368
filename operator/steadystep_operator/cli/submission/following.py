"""What the logs of a job do not say: why it waits, and how it ended."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.job_summary import problem_of

_LOOK_SECONDS = 2


@contextlib.contextmanager
def problems_told(cluster: Cluster, name: str, say: Callable[[str], None]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        told = None
        while not done.wait(_LOOK_SECONDS):
            with contextlib.suppress(ClusterError):  # the logs meet it too, and report it
                job = cluster.job(name)
                problem = None if job.finished else problem_of(job, time.time())
                if problem and problem.reason != told and not done.is_set():
                    say(f"{name} is held back. {problem.reason}: {problem.message}")
                told = problem.reason if problem else told

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def failure(cluster: Cluster, name: str) -> str:
    with contextlib.suppress(ClusterError):  # its ttlSecondsAfterFinished may be 0
        status = cluster.job(name).status
        return f"{name} has failed. {status.reason}: {status.message}\nMend that, and submit it again."
    return f"{name} has failed."
