"""`steadystep operator`: run TrainingJobs on a cluster."""

import logging
import re
from enum import StrEnum
from http import HTTPStatus
from typing import Annotated

import typer

from steadystep_operator.allocation.snapshot import HOST, MAX_TOPOLOGY_KEYS
from steadystep_operator.api.names import DNS_LABEL, DNS_SUBDOMAIN, LABEL_KEY, LABEL_VALUE
from steadystep_operator.cli.base.arguments import check_namespace, read_timeouts
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.kube.options import LeaseName, OperatorOptions, OperatorPods, OperatorTimeouts, StartupError

_DEFAULTS = OperatorOptions()


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def start_logging(style: LogFormat) -> None:
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler()
    handler.addFilter(lambda record: not _is_of_a_removed_api(record))
    if style is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
        handler.setFormatter(JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp="time"))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("kopf").setLevel(logging.ERROR)  # it warns that signals do not reach its thread


def _is_of_a_removed_api(record: logging.LogRecord) -> bool:
    """When Kueue is uninstalled, kopf logs tracebacks. The watches warn of it themselves, and start again."""
    error = record.exc_info[1] if record.exc_info else None
    return record.name.startswith("kopf") and getattr(error, "status", None) == HTTPStatus.NOT_FOUND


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
    device_class: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Ask for GPUs by Dynamic Resource Allocation, from this DeviceClass."),
    ] = None,
    allow_cpu_fallback: Annotated[
        bool,
        typer.Option(
            "--allow-cpu-fallback", help="For test clusters: a pod that was given GPUs and finds none uses the CPU."
        ),
    ] = False,
    topology_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL",
            help="A node label that says what is near what. Repeatable, widest first; the host always follows. "
            f"By default, {_DEFAULTS.topology_keys[0]}.",
        ),
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(metavar="NAMESPACE/NAME", help="Act only while holding this Lease, so that replicas take turns."),
    ] = None,
    network_policy_peer: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE/LABEL=VALUE",
            help="Give each job a NetworkPolicy that admits only its own pods and these, the operator's.",
        ),
    ] = None,
    relist_seconds: Annotated[int, typer.Option(min=1, max=3600, hidden=True)] = _DEFAULTS.relist_seconds,
    metrics_host: Annotated[
        str, typer.Option(help="The address that serves /metrics, /healthz and /readyz. Empty for all.")
    ] = _DEFAULTS.metrics_host,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="Their port.")] = _DEFAULTS.metrics_port,
    log_format: Annotated[LogFormat, typer.Option(help="json writes one object to a line.")] = LogFormat.TEXT,
) -> None:
    """Run the operator, in a pod or against KUBECONFIG."""
    for name in namespace or ():
        check_namespace(name, "; repeat the option for several")
    require_extra("operator")
    from steadystep_operator.kube.runtime.service import serve

    options = OperatorOptions(
        trainer_image=trainer_image,
        trainer_image_pull_policy=trainer_image_pull_policy,
        gpu_resource=gpu_resource,
        device_class=device_class,
        allow_cpu_fallback=allow_cpu_fallback,
        topology_keys=_topology_keys(topology_key) if topology_key else _DEFAULTS.topology_keys,
        namespaces=tuple(dict.fromkeys(namespace or ())),
        lease=None if lease is None else _lease_name(lease),
        network_policy_peer=None if network_policy_peer is None else _operator_pods(network_policy_peer),
        relist_seconds=relist_seconds,
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        timeouts=read_timeouts(OperatorTimeouts),
    )
    start_logging(log_format)
    try:
        serve(options)
    except StartupError as error:
        raise UsageError(str(error)) from None


def _topology_keys(given: list[str]) -> tuple[str, ...]:
    keys = given[:-1] if given[-1] == HOST else given
    for key in keys:
        if not re.fullmatch(LABEL_KEY, key):
            raise UsageError(f"--topology-key: {key!r} is not the key of a label; repeat the option for several")
    if HOST in keys or len(set(keys)) < len(keys):
        raise UsageError(f"--topology-key: give each key once, widest first; only the last may be {HOST}")
    if len(keys) > MAX_TOPOLOGY_KEYS:
        raise UsageError(f"--topology-key: at most {MAX_TOPOLOGY_KEYS} keys above the host, not {len(keys)}")
    return tuple(keys)


def _lease_name(text: str) -> LeaseName:
    if match := re.fullmatch(rf"({DNS_LABEL})/({DNS_SUBDOMAIN})", text):
        return LeaseName(*match.groups())
    raise UsageError(f"--lease: {text!r} is not NAMESPACE/NAME, such as steadystep-system/steadystep")


def _operator_pods(text: str) -> OperatorPods:
    if match := re.fullmatch(rf"({DNS_LABEL})/({LABEL_KEY})=({LABEL_VALUE})", text):
        return OperatorPods(*match.groups())
    raise UsageError(
        f"--network-policy-peer: {text!r} is not NAMESPACE/LABEL=VALUE, "
        "such as steadystep-system/app.kubernetes.io/name=steadystep"
    )
