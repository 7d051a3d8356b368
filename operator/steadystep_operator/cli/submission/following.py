"""Follows a job that was just submitted: its logs, and what those do not say, which is why it waits or has failed."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator

from steadystep_operator.api.status import JobPhase
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.job_summary import problem_of
from steadystep_operator.cli.cluster.merged_log import MergedLog
from steadystep_operator.kube.objects.jobs import StoredJob

Say = Callable[[str], None]

_LOOK_SECONDS = 1


def follow_to_end(cluster: Cluster, name: str, earlier_pods: Collection[str], say: Say) -> JobPhase:
    """The logs of `earlier_pods` are not shown: their traceback would look like that of the mended code."""
    with _problems_told(cluster, name, say):
        log = MergedLog(cluster, _once_begun(cluster, name), lambda text: say(f"warning: {text}"), earlier_pods)
        for line in log.follow():
            if line.pod not in earlier_pods:
                print(printable(f"[{line.pod}] {line.text}"), flush=True)
    if log.outcome is None:
        raise UsageError(f"{name} was deleted before it had finished")
    say(f"{name} has succeeded." if log.outcome == "Succeeded" else _failure(cluster, name))
    return log.outcome


def _once_begun(cluster: Cluster, name: str) -> StoredJob:
    job = cluster.job(name)
    while not (job.is_over or job.internal.next_serial):
        time.sleep(_LOOK_SECONDS)
        try:
            job = cluster.job(name)
        except ClusterError as error:
            if not error.is_transient:
                raise
    return job


@contextlib.contextmanager
def _problems_told(cluster: Cluster, name: str, say: Say) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        told = None
        while not done.wait(_LOOK_SECONDS):
            with contextlib.suppress(UsageError):  # the logs meet it too, and report it
                job = cluster.job(name)
                problem = None if job.finished else problem_of(job, time.time())
                if problem and problem.reason != told and not done.is_set():
                    say(f"{name} is held back. {problem.reason}: {problem.message}")
                    told = problem.reason

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _failure(cluster: Cluster, name: str) -> str:
    with contextlib.suppress(ClusterError):  # its ttlSecondsAfterFinished may be 0
        status = cluster.job(name).status
        return f"{name} has failed. {status.reason}: {status.message}\nMend that, and submit it again."
    return f"{name} has failed."
