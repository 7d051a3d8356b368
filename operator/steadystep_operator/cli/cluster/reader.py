"""Starts a pod that mounts a job's claim, and sees to it that the pod goes again."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from steadystep_operator.api.model import Json
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.reader_manifests import READER, holder_of, reader_job, reader_pod
from steadystep_operator.kube.objects.jobs import ResolvedTemplate

_LEASE_SECONDS = 60  # for which it outlives a command that is killed outright
_RENEWAL_SECONDS = 15
_START_SECONDS = 600  # its image may have to be pulled
_PATIENCE_SECONDS = 15  # with an obstacle that Kubernetes names
_TELL_SECONDS = 10
_LOOK_SECONDS = 0.2
_NOT_ENDED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


@contextlib.contextmanager
def reader(
    cluster: Cluster, job: str, template: ResolvedTemplate, claim: str, say: Callable[[str], None]
) -> Iterator[str]:
    """Yields the pod's name, once it runs."""
    name = f"{job[:40].replace('.', '-').rstrip('-')}-reader-{secrets.token_hex(3)}"
    pod, done = _admitted_pod(cluster, name, template, claim), threading.Event()
    threading.Thread(target=_renew, args=(cluster, name, done), daemon=True).start()
    try:
        cluster.write("POST", "jobs", reader_job(pod, _LEASE_SECONDS))
        yield _await_start(cluster, name, claim, say)
    finally:
        done.set()
        with contextlib.suppress(ClusterError):  # its lease then runs out
            cluster.write("DELETE", f"jobs/{name}", {"propagationPolicy": "Background"})


def _admitted_pod(cluster: Cluster, name: str, template: ResolvedTemplate, claim: str) -> Json:
    """By a dry run, since a batch Job whose pod is refused only tries again."""
    missing = f"spec.checkpoint.claimName: there is no claim {claim} in the namespace {cluster.namespace}"
    found = cluster.read(f"persistentvolumeclaims/{claim}", missing=missing)
    holder = holder_of(found, cluster.read("pods", _NOT_ENDED)["items"])
    pod = reader_pod(name, template, claim, holder, non_root=False)
    try:
        cluster.write("POST", "pods", pod, dry=True)
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN or "PodSecurity" not in str(error):
            raise
        pod = reader_pod(name, template, claim, holder, non_root=True)
        cluster.write("POST", "pods", pod, dry=True)
    return pod


def _renew(cluster: Cluster, name: str, done: threading.Event) -> None:
    began = time.time()
    while not done.wait(_RENEWAL_SECONDS):
        seconds = round(time.time() - began) + _LEASE_SECONDS
        with contextlib.suppress(ClusterError):
            cluster.write("PATCH", f"jobs/{name}", {"spec": {"activeDeadlineSeconds": seconds}})


def _await_start(cluster: Cluster, name: str, claim: str, say: Callable[[str], None]) -> str:
    began = unhindered = time.monotonic()
    has_told = False
    while True:
        pod = next(iter(cluster.read("pods", {"labelSelector": f"{READER}={name}"})["items"]), None)
        status, now = pod["status"] if pod else {}, time.monotonic()
        if pod and status["phase"] == "Running":
            return str(pod["metadata"]["name"])
        obstacle = _obstacle(status) if pod else "no pod was made"
        unhindered = unhindered if obstacle else now
        if status.get("phase") == "Failed" or now - unhindered > _PATIENCE_SECONDS or now - began > _START_SECONDS:
            why = obstacle or "".join(cluster.warnings_about(name)[-1:]) or f"it took over {_START_SECONDS} s"
            raise UsageError(f"the pod that reads the claim {claim} does not start: {why}")
        if now - began > _TELL_SECONDS and not has_told:
            say(f"waiting for the pod of {name}, which reads the claim {claim}; it may be pulling the job's image")
            has_told = True
        time.sleep(_LOOK_SECONDS)


def _obstacle(status: Json) -> str | None:
    states = [state for one in status.get("containerStatuses", ()) for state in one["state"].values()]
    for one in (status, *states, *(one for one in status.get("conditions", ()) if one["type"] == "PodScheduled")):
        if one.get("reason") not in (None, "ContainerCreating"):
            return f"{one['reason']}: {one.get('message', '')}".rstrip(": ")
    return None
