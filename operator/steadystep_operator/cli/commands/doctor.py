"""`steadystep doctor`: proves that this machine, or a cluster, can train."""

import contextlib
import platform
import re
import signal
import sys
import time
from collections.abc import Iterator
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from steadystep.contract.settings import MAX_WORKERS_PER_REPLICA
from steadystep_operator.api.jobfile import load_job
from steadystep_operator.api.names import DNS_SUBDOMAIN
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.cluster.options import Context, Kubeconfig, Namespace, connect
from steadystep_operator.cli.doctor.examination import Examination, Site
from steadystep_operator.cli.doctor.here import ThisMachine
from steadystep_operator.cli.doctor.jobs import Shape
from steadystep_operator.cli.doctor.report import Report, describe, in_order

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SPARE_SECONDS = 30  # so that the doctor gives up before its processes do


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def doctor(
    cluster: Annotated[bool, typer.Option("--cluster", help="Test two nodes of a cluster, not this machine.")] = False,
    output: Annotated[Format, typer.Option("--output", "-o", help="json is for a bug report.")] = Format.TEXT,
    gpus: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=MAX_WORKERS_PER_REPLICA,
            help="GPUs for each of the two replicas; 0 is the CPU. By default, half of this machine's, or 1 in a pod.",
        ),
    ] = None,
    timeout: Annotated[int, typer.Option(metavar="SECONDS", min=1, max=3600, help="Give up after this long.")] = 300,
    folder: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Here: the storage to test. By default, the temporary folder.")
    ] = None,
    job: Annotated[
        Path | None, typer.Option(metavar="FILE", help="On a cluster: take this job's template, GPUs and claim.")
    ] = None,
    claim: Annotated[
        str | None, typer.Option(metavar="NAME", help="On a cluster: the claim to test. By default, a new one.")
    ] = None,
    storage_class: Annotated[str | None, typer.Option(metavar="NAME", help="That of the new claim.")] = None,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Test the devices, network and storage, and train through a kill. Exits 1 on a fault."""
    site: Site
    if cluster:
        if folder:
            raise UsageError("--folder: is for this machine; on a cluster, name a --claim")
        shape = _shape(job, gpus, claim, timeout + _SPARE_SECONDS)
        if storage_class and shape.claim:
            raise UsageError(f"--storage-class: is for a new claim, but the claim {shape.claim} is to be tested")
        client = connect(kubeconfig, context, namespace)
        from steadystep_operator.cli.doctor.on_cluster import TwoNodes

        site, namespace = TwoNodes(client, shape, storage_class, _say), client.namespace
    else:
        given = {"--job": job, "--claim": claim, "--storage-class": storage_class, "--namespace": namespace}
        given |= {"--kubeconfig": kubeconfig, "--context": context}
        if misplaced := [name for name, value in given.items() if value is not None]:
            raise UsageError(f"{misplaced[0]}: needs --cluster")
        require_extra("trainer")
        site = ThisMachine(folder, gpus, timeout + _SPARE_SECONDS)

    started, examination = time.monotonic(), Examination(site, timeout, _say)
    with _closed_in_any_case(site):
        examination.run()
    report = Report(
        passed=examination.passed,
        steadystep=version("steadystep"),
        platform=platform.platform(),
        namespace=namespace,
        seconds=round(time.monotonic() - started, 1),
        findings=in_order(examination.findings),
        output=examination.output,
    )
    print(report.as_json() if output is Format.JSON else printable("\n".join(describe(report))))
    if not report.passed:
        raise typer.Exit(1)


def _shape(file: Path | None, gpus: int | None, claim: str | None, seconds: int) -> Shape:
    if claim is not None and not re.fullmatch(DNS_SUBDOMAIN, claim):
        raise UsageError(f"--claim: {claim!r} is not the name of a claim")
    if file is None:
        return Shape(1 if gpus is None else gpus, seconds, claim=claim)
    spec = load_job(file).spec
    return Shape(
        spec.gpus_per_replica if gpus is None else gpus, seconds, spec.template, claim or spec.checkpoint.claim_name
    )


@contextlib.contextmanager
def _closed_in_any_case(site: Site) -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    before = {number: signal.getsignal(number) for number in _STOPS}
    try:
        for number in _STOPS:
            if before[number] is not signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
                signal.signal(number, stop)
        yield
    finally:
        for number in _STOPS:
            signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C would leave pods behind
        site.close()
        for number, handler in before.items():
            signal.signal(number, handler)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has closed must not stop the clean-up
        print(printable(" ".join(text.split())), file=sys.stderr, flush=True)
