"""`steadystep submit`: starts a job on a cluster, with the code in a folder."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from steadystep_operator.api.jobfile import JobFileError, load_objects
from steadystep_operator.api.model import Json
from steadystep_operator.api.names import DNS_SUBDOMAIN
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.base.arguments import check_namespace
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.cluster.options import Context, Kubeconfig, Namespace, connect
from steadystep_operator.cli.submission.rendering import as_yaml


def submit(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A TrainingJob in YAML or JSON; - is standard input.")],
    workdir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Ship this folder, of up to 4 MiB compressed, and run the command in it."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show the logs, and exit as the job does.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Start a new run in place of a job of that name.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the manifests. Needs no cluster.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Start a job on a cluster, with the code in a folder."""
    if dry_run and (follow or restart):
        raise UsageError("--dry-run: goes with neither --follow nor --restart")
    job, claims = _read(file)
    namespace = _namespace(job, namespace)
    require_extra("operator", "pathspec")
    from steadystep_operator.cli.submission.checks import check_forgotten_folder
    from steadystep_operator.cli.submission.manifests import plain
    from steadystep_operator.cli.submission.packing import with_folder

    manifests = plain(job, claims, namespace)
    if workdir is not None:
        manifests = with_folder(manifests, workdir, file, _say)
    else:
        for warning in check_forgotten_folder(job.spec.trainer_container(), (Path(), file.parent)):
            _say(f"warning: {warning}")
    if dry_run:
        print(as_yaml([*manifests.claims, *manifests.code, manifests.job]), end="")
        return

    cluster = connect(kubeconfig, context, namespace)
    from steadystep_operator.cli.submission.delivery import Delivery
    from steadystep_operator.cli.submission.following import follow_to_end

    earlier_pods = Delivery(cluster, manifests, _say).carry_out(restart=restart)
    if not follow:
        return
    try:
        outcome = follow_to_end(cluster, manifests.name, earlier_pods, _say)
    except KeyboardInterrupt:
        _say(f"{manifests.name} goes on. To stop it: kubectl delete tj {manifests.name} -n {cluster.namespace}")
        raise
    if outcome == "Failed":
        raise typer.Exit(1)


def _say(text: str) -> None:
    """Standard output is for the manifests and the logs."""
    print(printable(text), file=sys.stderr, flush=True)


def _read(file: Path) -> tuple[TrainingJob, list[Json]]:
    job, others = load_objects(file)
    if "generateName" in (job.metadata.model_extra or {}):
        raise JobFileError(file, "metadata.generateName: give a name instead, by which the job is submitted again")
    if problem := job.spec.command_problem():
        raise UsageError(problem)
    for other in others:
        if (kind := other.get("kind")) != "PersistentVolumeClaim":
            raise JobFileError(
                file, f"holds a {kind}; submit makes only the job and claims, so apply that with kubectl"
            )
        name = other["metadata"].get("name") if isinstance(other.get("metadata"), dict) else None
        if not isinstance(name, str) or not re.fullmatch(DNS_SUBDOMAIN, name):
            raise JobFileError(file, f"metadata.name of a PersistentVolumeClaim: {name!r} is not a valid name")
    return job, others


def _namespace(job: TrainingJob, option: str | None) -> str | None:
    own = job.metadata.namespace if "namespace" in job.metadata.model_fields_set else None
    if own and option and own != option:
        raise UsageError(f"--namespace: is {option}, and the job's metadata.namespace is {own}")
    if (namespace := option or own) is not None:
        check_namespace(namespace)
    return namespace
