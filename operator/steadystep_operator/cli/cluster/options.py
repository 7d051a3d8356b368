"""The options of the commands that look at a cluster's jobs. They are named as kubectl's are."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steadystep_operator.api.names import DNS_SUBDOMAIN
from steadystep_operator.cli.base.arguments import check_namespace
from steadystep_operator.cli.base.errors import UsageError, require_extra

if TYPE_CHECKING:
    from steadystep_operator.cli.cluster.client import Cluster

Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="By default, that of the context.")
]
Kubeconfig = Annotated[Path | None, typer.Option(metavar="FILE", help="By default, KUBECONFIG or ~/.kube/config.")]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="By default, the kubeconfig's current one.")]
ExitStatus = Annotated[bool, typer.Option("--exit-status", help="When the job ends, exit with 1 if it has failed.")]


def job_name(text: str) -> str:
    """Also takes kubectl's tj/NAME."""
    if match := re.fullmatch(rf"(?:(?:tj|trainingjobs?(?:\.steadystep\.dev)?)/)?({DNS_SUBDOMAIN})", text):
        return match[1]
    raise UsageError(f"JOB: {text!r} is not the name of a job")


def connect(kubeconfig: Path | None, context: str | None, namespace: str | None) -> "Cluster":
    if namespace is not None:
        check_namespace(namespace)
    if kubeconfig and not kubeconfig.exists():
        raise UsageError(f"--kubeconfig: there is no file {kubeconfig}")
    require_extra("operator")
    from steadystep_operator.cli.cluster.client import Cluster

    return Cluster(kubeconfig, context, namespace)
