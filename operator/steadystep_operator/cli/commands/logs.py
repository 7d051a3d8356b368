"""`steadystep logs`: what a job's workers print, as one stream."""

import heapq
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from steadystep.store import locate
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.cluster.kept_logs import kept_parts, read_kept
from steadystep_operator.cli.cluster.log_lines import BY_TIME, Line
from steadystep_operator.cli.cluster.options import Context, ExitStatus, Kubeconfig, Namespace, connect, job_name
from steadystep_operator.cli.runs.source import DirectSource, explained

_FOLDER = re.compile(r"\.$|(?!tj/|trainingjobs?(\.steadystep\.dev)?/).*/")


def logs(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The TrainingJob's name, or an output folder, as in ./lm.")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends, with the pods that join it.")
    ] = False,
    exit_status: ExitStatus = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Print the output of a job's workers, merged by time."""
    if exit_status and not follow:
        raise UsageError("--exit-status: needs --follow")
    if _FOLDER.match(job):
        if follow:
            raise UsageError("--follow: needs a job's name, not a folder")
        _print(_kept_in(DirectSource(locate(job, "JOB"))), flush=False)
        return
    name = job_name(job)
    cluster = connect(kubeconfig, context, namespace)
    from steadystep_operator.cli.cluster.merged_log import MergedLog

    log = MergedLog(cluster, cluster.job(name), _warn)
    _print(log.follow() if follow else log.so_far(), flush=follow)
    if exit_status and log.outcome is None:
        raise UsageError(f"{name} was deleted before it had finished")
    if (exit_status and log.outcome == "Failed") or (log.is_partial and not follow):
        raise typer.Exit(1)


def _kept_in(source: DirectSource) -> Iterator[Line]:
    with explained(source):
        if not (parts := kept_parts(source)):
            raise UsageError(f"JOB: {source.place} is not an output folder that has logs")
        return heapq.merge(*read_kept(source, parts, _warn).values(), key=BY_TIME)


def _print(lines: Iterable[Line], *, flush: bool) -> None:
    for line in lines:
        print(printable(f"[{line.pod}] {line.text}"), flush=flush)


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)
