"""`steadystep fetch`: a job's model and step log, in a folder of this machine."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer
from rich.filesize import decimal

from steadystep.contract.output import MODEL
from steadystep.contract.uris import is_uri
from steadystep.store import locate
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.stopping import stops_raised
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.cluster.options import Context, Kubeconfig, Namespace, connect, job_name
from steadystep_operator.cli.fetching.progress import with_bar
from steadystep_operator.cli.fetching.target import Target, open_target
from steadystep_operator.cli.fetching.transfer import Extent, Outcome, Transfer
from steadystep_operator.cli.runs.source import DirectSource, Source, explained, missing_credentials


def fetch(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The TrainingJob's name, or a run's URI.")],
    place: Annotated[str, typer.Argument(metavar="DIR", help="Where to put it. The same folder is updated.")],
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Also every checkpoint.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also the checkpoints, the logs and the script's own files.")
    ] = False,
    path: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Another run's folder on the job's claim, in place of its own.")
    ] = None,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Copy a job's model and step log to this machine."""
    extent = Extent.EVERYTHING if everything else Extent.CHECKPOINTS if checkpoints else Extent.RESULT
    if not isinstance(folder := locate(place), Path):
        raise UsageError(f"DIR: {folder} should be a folder of this machine")
    opened = _open(job, path, namespace, kubeconfig, context)
    with stops_raised(), opened as source, open_target(folder, source.place) as target, explained(source):
        if missing := missing_credentials(source.place):
            _warn(f"{missing}; asking for this machine's cloud identity")
        outcome = Transfer(source, target, with_bar, _warn).run(extent)
    if not target.arrived:
        raise UsageError(f"{source.place} holds no files yet")
    print(printable("\n".join([*_listing(target), _conclusion(outcome, folder)])))
    if outcome.left_out:
        raise typer.Exit(1)


def _open(
    job: str, path: str | None, namespace: str | None, kubeconfig: Path | None, context: str | None
) -> contextlib.AbstractContextManager[Source]:
    other = None if path is None else PurePosixPath(path)
    if other and (is_uri(job) or other.is_absolute() or not other.parts or ".." in other.parts):
        raise UsageError("--path: takes a job's name, and a folder that is relative to its claim, without '..'")
    if is_uri(job):
        return contextlib.nullcontext(DirectSource(locate(job, "JOB")))
    name = job_name(job)
    cluster = connect(kubeconfig, context, namespace)
    from steadystep_operator.cli.cluster.job_output import open_output

    return open_output(cluster, cluster.job(name), _warn, other)


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def _listing(target: Target) -> Iterator[str]:
    for name, checksum in sorted(target.arrived.items()):
        yield f"{checksum}  {decimal((target.folder / name).stat().st_size):>9}  {name}"


def _conclusion(outcome: Outcome, folder: Path) -> str:
    if outcome.is_complete:
        return f"The model is {folder / MODEL}"
    if not outcome.has_run:
        return f"The files are in {folder}"
    if not outcome.checkpoints:
        return "The run has not finished and has no checkpoint yet, so there are no weights to fetch."
    step = max(outcome.checkpoints)
    return (
        f"The run has not finished, so it has no {MODEL}. Its newest checkpoint is of step {step}. For the weights:\n"
        f"  steadystep export {shlex.quote(str(folder))} --output model.safetensors"
    )
