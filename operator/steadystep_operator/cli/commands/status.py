"""`steadystep status`: how a namespace's jobs are doing, or one of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from steadystep_operator.api.status import JobPhase
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.cluster.options import Context, ExitStatus, Kubeconfig, Namespace, connect, job_name

if TYPE_CHECKING:
    from steadystep_operator.cli.cluster.client import Cluster

_WATCH_SECONDS = 2  # about as often as the operator writes progress


@dataclass(frozen=True)
class _View:
    text: str
    source: object  # what the text was made from, the clock aside
    outcome: JobPhase | None = None  # of a job that is over


def status(
    job: Annotated[str | None, typer.Argument(metavar="JOB", help="By default, a table of all jobs.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until the job ends.")] = False,
    exit_status: ExitStatus = False,
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="A table of the whole cluster.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show how jobs are doing, and how to help one that is stuck."""
    if exit_status and not (watch and job):
        raise UsageError("--exit-status: needs a JOB and --watch")
    if everywhere and job:
        raise UsageError("--all-namespaces: is for the table of all jobs, so it takes no JOB")
    name = None if job is None else job_name(job)
    cluster = connect(kubeconfig, context, namespace)
    view = _look(cluster, name, everywhere)
    if not watch:
        print(printable(view.text))
    elif _watch(view, lambda: _look(cluster, name, everywhere)) == "Failed" and exit_status:
        raise typer.Exit(1)


def _look(cluster: "Cluster", name: str | None, everywhere: bool) -> _View:
    from steadystep_operator.cli.cluster.job_summary import describe_job, describe_jobs, is_stale

    if name is None:
        jobs, now = cluster.jobs(everywhere=everywhere), time.time()
        source = [(job, is_stale(job, now)) for job in jobs]
        return _View("\n".join(describe_jobs(jobs, None if everywhere else cluster.namespace, now)), source)
    job = cluster.job(name)
    workers, now = cluster.workers(job), time.time()
    outcome = job.status.phase if job.is_over else None
    return _View("\n".join(describe_job(job, workers, now)), (job, workers, is_stale(job, now)), outcome)


def _watch(view: _View, look: Callable[[], _View]) -> JobPhase:
    """A terminal is drawn over. Anything else gets the text again after each change."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from steadystep_operator.cli.cluster.client import ClusterError

    console, shown, answered = Console(), None, view
    in_place = console.file.isatty() and console.is_interactive
    with Live(console=console if in_place else Console(quiet=True, force_terminal=False), auto_refresh=False) as live:
        while True:
            if in_place:
                live.update(Text(printable(view.text)), refresh=True)
            elif view.source != shown:
                print(printable(view.text), end="\n\n", flush=True)
            if view.outcome:
                return view.outcome
            shown = view.source
            time.sleep(_WATCH_SECONDS)
            try:
                view = answered = look()
            except ClusterError as error:
                if not error.is_transient:
                    raise
                view = _View(f"Out of date, and trying again: {error}\n\n{answered.text}", error.status)
