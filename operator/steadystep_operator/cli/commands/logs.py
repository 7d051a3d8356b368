"""`steadystep logs`: what a job's workers print, as one stream."""

import sys
from typing import Annotated

import typer

from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.cluster.options import Context, ExitStatus, Kubeconfig, Namespace, connect, job_name


def logs(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The TrainingJob's name.")],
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
    name = job_name(job)
    cluster = connect(kubeconfig, context, namespace)
    from steadystep_operator.cli.cluster.merged_log import MergedLog

    log = MergedLog(cluster, cluster.job(name), warn=lambda text: print(f"warning: {printable(text)}", file=sys.stderr))
    for line in log.follow() if follow else log.so_far():
        print(printable(f"[{line.pod}] {line.text}"), flush=follow)
    if exit_status and log.outcome is None:
        raise UsageError(f"{name} was deleted before it had finished")
    if (exit_status and log.outcome == "Failed") or (log.unread and not follow):
        raise typer.Exit(1)
