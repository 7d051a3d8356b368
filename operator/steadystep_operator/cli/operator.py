"""`steadystep operator`: run TrainingJobs on a cluster."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from steadystep_operator.cli.errors import UsageError, require_extra
from steadystep_operator.kube.options import Options, StartupError

_DEFAULTS = Options()


class PullPolicy(StrEnum):
    ALWAYS = "Always"
    IF_NOT_PRESENT = "IfNotPresent"
    NEVER = "Never"


def operator(
    trainer_image: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="The image for jobs that name none: the bundled trainer's.")
    ] = None,
    trainer_image_pull_policy: Annotated[PullPolicy | None, typer.Option(help="That image's pull policy.")] = None,
    namespace: Annotated[
        list[str] | None, typer.Option(help="Run only this namespace's jobs. Repeatable. By default, all.")
    ] = None,
    gpu_resource: Annotated[str, typer.Option(help="The resource that counts GPUs.")] = _DEFAULTS.gpu_resource,
    metrics_host: Annotated[
        str, typer.Option(help="The address that serves /metrics, /healthz and /readyz.")
    ] = _DEFAULTS.metrics_host,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="Their port.")] = _DEFAULTS.metrics_port,
) -> None:
    """Run the operator, in a pod or against KUBECONFIG."""
    for name in namespace or ():
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
            raise UsageError(f"--namespace: {name!r} is not the name of a namespace; repeat the option for several")
    require_extra("operator")
    from steadystep_operator.kube.service import serve

    options = Options(
        trainer_image=trainer_image,
        trainer_image_pull_policy=trainer_image_pull_policy,
        gpu_resource=gpu_resource,
        namespaces=tuple(dict.fromkeys(namespace or ())),
        metrics_host=metrics_host,
        metrics_port=metrics_port,
    )
    try:
        serve(options)
    except StartupError as error:
        raise UsageError(str(error)) from None
