"""An examination of a cluster, with no more rights than the built-in edit role gives in one namespace."""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import PurePosixPath

from steadystep.contract.doctor import Address
from steadystep_operator.api.model import Json
from steadystep_operator.api.names import PLURAL
from steadystep_operator.api.reasons import Problem, Reason, advice_for
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.cluster.job_summary import problem_of
from steadystep_operator.cli.cluster.log_lines import read_lines
from steadystep_operator.cli.doctor.examination import Sighting
from steadystep_operator.cli.doctor.jobs import LABELS, PEER, Shape, keep_pods_apart, pod_spec, probe_job, training_job
from steadystep_operator.kube.manifests.pod_template import OUTPUT_MOUNT
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.objects.resources import affinity_terms, narrow_affinity

_CLAIMS = "persistentvolumeclaims"
_PATIENCE_SECONDS = 10  # with any other reason than these, which time alone may mend:
_WORTH_WAITING = (
    Reason.AWAITING_ROOM,
    Reason.CLAIM_NOT_BOUND,
    Reason.INSUFFICIENT_CAPACITY,
    Reason.PREEMPTED,
    Reason.UNSCHEDULABLE,
)
_REMOVAL_SECONDS = 30
_EVENTS_KEPT = 5
# Where a job's own advice is of no use: the doctor's are gone by the time that it is read.
_ADVICE: dict[str, str | None] = {
    **dict.fromkeys((Reason.BACKOFF_LIMIT_EXCEEDED, Reason.BACK_OFF, Reason.CANNOT_RUN)),
    Reason.INSUFFICIENT_CAPACITY: "The doctor needs two nodes with room for a pod each. Wait for room, or ask for less "
    "with --gpus. For nodes with taints, give --job a job whose template tolerates them.",
    Reason.CLAIM_NOT_BOUND: "Name a storage class that has ReadWriteMany volumes with --storage-class, or a claim of "
    "yours with --claim.",
}


class TwoNodes:
    """The allocator packs a job's pods, so each probe is a job of its own, and keeps off the other's node."""

    def __init__(self, cluster: Cluster, shape: Shape, storage_class: str | None, say: Callable[[str], None]) -> None:
        self._cluster, self._storage_class, self._say = cluster, storage_class, say
        self._name = f"doctor-{secrets.token_hex(3)}"
        self._makes_claim, self._shape = shape.claim is None, replace(shape, claim=shape.claim or self._name)
        self._made: list[str] = []
        self._watched: list[str] = []  # jobs
        self._pods: dict[str, Sequence[WorkerPod]] = {}  # by job
        self._logs: dict[str, dict[str, list[str]]] = {}  # by job and pod, since a pod's log goes with it
        self._held_back_since: dict[str, float] = {}  # by job
        self._seen: dict[str, Sighting] = {}

    def start_probes(self) -> None:
        self._cluster.check_installed()
        if self._makes_claim:
            spec: Json = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
            spec |= {"storageClassName": self._storage_class} if self._storage_class else {}
            self._create(_CLAIMS, {"metadata": {"name": self._name, "labels": LABELS}, "spec": spec})
        self._start(self._probe(0))

    def introduce(self, side: int, other: Address) -> None:
        pod = self._pods[self._watched[side]][-1].name
        self._cluster.write("PATCH", f"pods/{pod}", {"metadata": {"annotations": {PEER: other.model_dump_json()}}})

    def start_training(self) -> None:
        """On the nodes of the probes, which have been checked and have the image."""
        job, nodes = training_job(self._name, self._shape), [self._pods[name][-1].node for name in self._watched]
        _keep_to(job, "In", nodes)
        keep_pods_apart(job)
        self._watched.clear()
        self._start(job)

    def scale(self, replicas: int) -> None:
        self._cluster.write("PATCH", f"{PLURAL}/{self._name}/scale", {"spec": {"replicas": replicas}})

    def look(self) -> list[Sighting]:
        for name in self._watched:
            try:
                self._seen[name] = self._look_at(name)
            except ClusterError as error:
                if not error.is_transient:
                    raise
        sightings = [self._seen.get(name, Sighting()) for name in self._watched]
        if self._watched == [first := f"{self._name}-0"]:
            if placed := [pod.node for pod in self._pods.get(first, ()) if pod.is_bound]:
                _keep_to(second := self._probe(1), "NotIn", placed[-1:])
                self._start(second)
            sightings.append(Sighting())
        return sightings

    def events(self) -> list[str]:
        with contextlib.suppress(ClusterError):
            return self._cluster.warnings_about(self._name)[-_EVENTS_KEPT:]
        return []

    def close(self) -> None:
        for resource in reversed(self._made):
            try:
                self._cluster.write("DELETE", resource, {"propagationPolicy": "Background"})
            except ClusterError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    self._say(f"Delete {resource} in the namespace {self._cluster.namespace} yourself: {error}")
        deadline = time.monotonic() + _REMOVAL_SECONDS
        with contextlib.suppress(ClusterError):
            while any(map(self._cluster.has, self._made)) and time.monotonic() < deadline:
                time.sleep(0.25)

    def _probe(self, side: int) -> Json:
        return probe_job(f"{self._name}-{side}", self._shape, side, PurePosixPath(OUTPUT_MOUNT, self._name))

    def _start(self, job: Json) -> None:
        self._create(PLURAL, job)
        self._watched.append(job["metadata"]["name"])

    def _create(self, plural: str, body: Json) -> None:
        self._made.append(f"{plural}/{body['metadata']['name']}")  # first: a Ctrl-C may come before the answer
        try:
            self._cluster.write("POST", plural, body)
        except ClusterError as error:
            if not error.is_transient:
                self._made.pop()
            raise

    def _look_at(self, name: str) -> Sighting:
        job, now = self._cluster.job(name), time.time()
        self._pods[name] = pods = self._cluster.workers(job) or self._pods.get(name, ())
        logs = self._logs.setdefault(name, {})
        for pod in (pod for pod in pods if pod.endpoint or pod.termination):
            with contextlib.suppress(ClusterError):  # it has just gone, or its node has
                stream = self._cluster.log(pod.name, self._shape.trainer, since=None, follow=False)
                logs[pod.name] = [line.text for line in read_lines(pod.name, stream, None)]
        problem = problem_of(job, now)
        if problem and name == self._name and "anti-affinity" in problem.message:
            problem = replace(problem, message="the second pod was meant for the first one's node, and is being moved")
        return Sighting(
            lines=[line for lines in logs.values() for line in lines],
            node=pods[-1].node if pods and name != self._name else None,
            succeeded=job.status.phase == "Succeeded",
            failed=job.status.phase == "Failed" or self._is_stuck(name, problem, now),
            problem=problem,
            advice=_ADVICE.get(problem.reason, advice_for(problem.reason)) if problem else None,
        )

    def _is_stuck(self, name: str, problem: Problem | None, now: float) -> bool:
        if problem is None or problem.reason in _WORTH_WAITING:
            self._held_back_since.pop(name, None)
            return False
        # Whatever the reason: a pull that fails has two, in turns.
        return now - self._held_back_since.setdefault(name, now) > _PATIENCE_SECONDS


def _keep_to(job: Json, operator: str, nodes: Sequence[str]) -> None:
    """A rule about a node's name takes one name, so `In` needs a term for each."""
    pod, terms = pod_spec(job), []
    for node in nodes:
        narrowed = dict(pod)
        narrow_affinity(narrowed, "matchFields", {"key": "metadata.name", "operator": operator, "values": [node]})
        terms += affinity_terms(narrowed)
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pod["affinity"] = narrowed["affinity"] | {"nodeAffinity": narrowed["affinity"]["nodeAffinity"] | required}
