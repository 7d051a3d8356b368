"""The operator as a process, on a real API server and scheduler. Nodes are made up, so tests write pods' statuses."""

import contextlib
import http.client
import json
import os
import re
import secrets
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from steadystep.contract import env
from steadystep.contract.messages import Exit
from support.apiserver import JOBS, ApiServer, Refused, eventually
from support.documents import job_document
from support.forked import ForkedCommand
from support.ports import free_port
from support.scripted_agent import ScriptedAgent, progress

Json = dict[str, Any]
TRAINER_IMAGE = "registry.example/steadystep-trainer:1"
ON_CLAIM = {"claimName": "runs"}
# Only waits that nothing can run out on: a short `silence` or `lease` would fail tests on a busy machine.
QUICK = {"progress": 0.02, "recheck": 0.1, "reconnect": 0.1, "renewal": 0.2}
_READY = {"type": "Ready", "status": "True"}
_PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"


class Operator:
    def __init__(self, kubeconfig: Path, log: Path, timeouts: Json | None = QUICK) -> None:
        """With no `timeouts` it runs as installed: with the real ones, in an interpreter of its own."""
        self.log = log
        self._kubeconfig, self._timeouts = kubeconfig, timeouts
        self._port = free_port()
        self._process: subprocess.Popen[bytes] | ForkedCommand | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def leading(self) -> bool:
        return self.metrics()["steadystep_operator_leader"] == 1

    def start(self, *flags: str) -> None:
        arguments = ["operator", f"--metrics-port={self._port}", f"--trainer-image={TRAINER_IMAGE}", *flags]
        variables = {**os.environ, "KUBECONFIG": str(self._kubeconfig), "NO_PROXY": "*", "no_proxy": "*"}
        if self._timeouts:
            self._process = ForkedCommand(arguments, self.log, variables | {env.TIMEOUTS: json.dumps(self._timeouts)})
        else:
            with self.log.open("ab") as output:
                command = [sys.executable, "-m", "steadystep_operator.cli.main", *arguments]
                self._process = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
        eventually(lambda: self._process.poll() is not None or self.get("/readyz"), "the operator to be ready")
        assert self._process.poll() is None, self.log.read_text()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def terminate(self) -> int:
        self._process.send_signal(signal.SIGTERM)
        return self._process.wait(60)

    def get(self, path: str) -> str | None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            with contextlib.suppress(OSError):
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read().decode() if response.status == 200 else None
            return None

    def metrics(self, **labels: str) -> dict[str, float]:
        """The samples with exactly these labels."""
        families = text_string_to_metric_families(self.get("/metrics"))
        return {one.name: one.value for family in families for one in family.samples if one.labels == labels}


class Scene:
    """One test's namespace, nodes and agents."""

    def __init__(self, server: ApiServer, operator: Operator) -> None:
        self.server = server
        self.operator = operator
        self.namespace = server.new_namespace()
        self.core = f"/api/v1/namespaces/{self.namespace}"
        self.jobs = f"{JOBS}/namespaces/{self.namespace}/trainingjobs"
        self.agents: dict[str, ScriptedAgent] = {}
        self._gpus = 0  # on the nodes that take pods, less the strangers'
        self._has_jobs = False
        self._first_version = server.request("GET", f"{self.core}/pods")["metadata"]["resourceVersion"]

    def close(self) -> None:
        self.server.request("DELETE", self.jobs)
        # Or it could make a pod that outlives this test, on a node of the next.
        eventually(lambda: self.namespace not in (self.operator.get("/metrics") or ""), "the operator to let go")
        self._await_gpus("wanted", 0)  # a job's demand stands until the reconcile that is under way has ended
        self.server.request("DELETE", "/api/v1/nodes")
        self.server.request("DELETE", f"{self.core}/resourcequotas")
        self.server.request("DELETE", f"{_PRIORITY_CLASSES}?labelSelector=made-by=test")
        self.server.request("DELETE", f"{self.core}/pods?gracePeriodSeconds=0")
        for agent in self.agents.values():
            agent.close()
        self._await_gpus("free", 0)

    def add_node(self, name: str, gpus: int, labels: Json | None = None, more: Json | None = None, **spec: Any) -> None:
        room = {"cpu": "16", "memory": "64Gi", "pods": "110", "nvidia.com/gpu": str(gpus), **(more or {})}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
        self.server.request("POST", "/api/v1/nodes", {"metadata": metadata, "spec": spec, "status": status})
        self._gpus += 0 if spec.get("unschedulable") else gpus

    def add_stranger(self, name: str, node: str, gpus: int) -> Json:
        """A pod that is no job's."""
        container = {"name": "notebook", "image": "notebook", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
        pod = {"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [container]}}
        self._gpus -= gpus
        return self.server.request("POST", f"{self.core}/pods", pod)

    def add_claim(
        self, name: str = "runs", *, bound: bool = True, mode: str = "ReadWriteMany", on: Json | None = None
    ) -> None:
        """`on` has the labels of the nodes that can mount it."""
        common = {"accessModes": [mode], "storageClassName": ""}
        claim = {"metadata": {"name": name}, "spec": {**common, "resources": {"requests": {"storage": "1Gi"}}}}
        if bound:
            volume = f"{self.namespace}-{name}"
            spec = {**common, "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/unused"}}
            if on:
                labels = [{"key": key, "operator": "In", "values": [value]} for key, value in on.items()]
                spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": labels}]}}
            self.server.request("POST", "/api/v1/persistentvolumes", {"metadata": {"name": volume}, "spec": spec})
            claim["spec"]["volumeName"] = volume
            claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
        claims = f"{self.core}/persistentvolumeclaims"
        self.server.request("POST", claims, claim)
        if bound:
            self.server.request("PATCH", f"{claims}/{name}/status", {"status": {"phase": "Bound"}})

    def add_quota(self, hard: Json, **spec: Any) -> None:
        """Needs the fixture `controllers`."""
        quotas = f"{self.core}/resourcequotas"
        self.server.request("POST", quotas, {"metadata": {"name": "team"}, "spec": {"hard": hard, **spec}})
        eventually(lambda: self.server.request("GET", f"{quotas}/team")["status"].get("used"), "the quota's status")

    def pods_ever(self) -> list[Json]:
        """Each that has been made in the namespace, as it was last seen, by the API server's own record."""
        path = f"{self.core}/pods?watch=true&timeoutSeconds=1&resourceVersion={self._first_version}"
        events = map(json.loads, self.server.kubectl("get", "--raw", path).stdout.splitlines())
        return list({event["object"]["metadata"]["uid"]: event["object"] for event in events}.values())

    def apply(self, name: str = "lm", labels: Json | None = None, **spec: Any) -> Json:
        if not self._has_jobs:
            # Each kind has its own watch, so the first job could overtake the nodes and pods that were set up for it.
            self._await_gpus("free", self._gpus)
            self._has_jobs = True
        document = job_document(name, **spec)
        document["metadata"]["labels"] = labels or {}
        return self.server.request("POST", self.jobs, document)

    def delete(self, name: str) -> None:
        """Waits until the operator knows, or it might replace a pod that goes next. Nothing here collects garbage."""
        self.server.request("DELETE", f"{self.jobs}/{name}")
        eventually(lambda: not self.operator.metrics(namespace=self.namespace, trainingjob=name), "the job to be gone")

    def edit(self, name: str = "lm", **spec: Any) -> None:
        self.server.request("PATCH", f"{self.jobs}/{name}", {"spec": spec})

    def scale(self, replicas: int, name: str = "lm") -> None:
        self.server.request("PATCH", f"{self.jobs}/{name}/scale", {"spec": {"replicas": replicas}})

    def status(self, name: str = "lm", **expected: Any) -> Json:
        """Waits until the status is of the present spec and has these values."""
        job: Json = {}

        def matches() -> bool:
            job.update(self.server.request("GET", f"{self.jobs}/{name}"))
            wanted = {**expected, "observedGeneration": job["metadata"]["generation"]}
            return all(job.get("status", {}).get(field) == value for field, value in wanted.items())

        eventually(matches, lambda: f"{expected} in {json.dumps(job.get('status'))}\n{self._log_tail()}")
        return job["status"]

    def pods(self, count: int, name: str = "lm") -> list[Json]:
        """Waits until the job has this many pods that are not being deleted. Oldest first."""
        found: list[Json] = []

        def matches() -> bool:
            pods = self.server.request("GET", f"{self.core}/pods?labelSelector=steadystep.dev/job={name}")["items"]
            found[:] = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            return len(found) == count

        eventually(matches, lambda: f"{count} pods, not {list(map(name_of, found))}\n{self._log_tail()}")
        return sorted(found, key=lambda pod: int(pod["metadata"]["annotations"]["steadystep.dev/serial"]))

    def node_of(self, pod: Json) -> str:
        """Waits for the scheduler."""
        path = f"{self.core}/pods/{name_of(pod)}"
        return eventually(lambda: self.server.request("GET", path)["spec"].get("nodeName"), "the pod to be bound")

    def replacement(self, pod: Json, count: int = 1) -> Json:
        """Waits until the job has this many pods, and this one is not among them. Returns the newest."""
        return eventually(lambda: name_of(pod) not in map(name_of, pods := self.pods(count)) and pods, "another pod")[
            -1
        ]

    def events(self, reason: str) -> list[Json]:
        path = f"{self.core}/events?fieldSelector=reason={reason},involvedObject.kind=TrainingJob"
        return self.server.request("GET", path)["items"]

    def event(self, reason: str) -> Json:
        return eventually(lambda: self.events(reason), f"an event {reason}")[0]

    def set_containers(self, pod: Json, states: dict[str, Json], **status: Any) -> None:
        self.node_of(pod)  # the scheduler would never free the room of a pod that ended while it was being bound
        common = {"image": "any", "imageID": "", "ready": False, "restartCount": 0}
        containers = [{"name": name, "state": state, **common} for name, state in states.items()]
        body = {"status": {"containerStatuses": containers, **status}}
        self.server.request("PATCH", f"{self.core}/pods/{name_of(pod)}/status", body)

    def start(self, pod: Json, *, differs: str | None = None) -> ScriptedAgent:
        if name_of(pod) not in self.agents:
            host = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
            self.agents[name_of(pod)] = ScriptedAgent(name_of(pod), host, variables_of(pod)[env.TOKEN])
            self.agents[name_of(pod)].differs = differs
            states = {container["name"]: {"running": {}} for container in pod["spec"]["containers"]}
            self.set_containers(pod, states, phase="Running", podIP=host, podIPs=[{"ip": host}], conditions=[_READY])
        return self.agents[name_of(pod)]

    def train(self, replicas: int, name: str = "lm") -> list[ScriptedAgent]:
        """Starts the job's pods, and waits until they train."""
        agents = [self.start(pod) for pod in self.pods(replicas, name)]
        self.status(name, phase="Running", replicas=replicas)
        return agents

    def train_anew(self, replicas: int) -> list[ScriptedAgent]:
        """Removes all started pods once the operator has deleted them, and trains with their successors."""

        def are_deleted() -> bool:
            pods = self.server.request("GET", f"{self.core}/pods")["items"]
            return all("deletionTimestamp" in pod["metadata"] for pod in pods if name_of(pod) in self.agents)

        eventually(are_deleted, lambda: f"the earlier pods to be deleted\n{self._log_tail()}")
        for name in list(self.agents):
            self.agents.pop(name).close()
            self.vanish({"metadata": {"name": name}})
        return self.train(replicas)

    def fail(self, agent: ScriptedAgent, message: str = "ValueError: oops", name: str = "lm") -> Json:
        agent.say(exit=Exit(code=2, message=message, permanent=True))
        return self.status(name, phase="Failed")

    def succeed(self, main: ScriptedAgent) -> Json:
        main.say(phase="finished", progress=progress(100), last_checkpoint=100, exit=Exit(code=0))
        return self.status(phase="Succeeded")

    def end(self, pod: Json, code: int, **details: Any) -> None:
        if agent := self.agents.pop(name_of(pod), None):
            agent.close()
        state = {"terminated": {"exitCode": code, **details}}
        self.set_containers(pod, {"trainer": state}, phase="Failed" if code else "Succeeded")

    def add_priority_class(self, name: str, value: int, **fields: Any) -> None:
        metadata = {"name": name, "labels": {"made-by": "test"}}
        self.server.request("POST", _PRIORITY_CLASSES, {"metadata": metadata, "value": value, **fields})

    def clear_leavers(self, count: int) -> None:
        """Waits until this many pods are being deleted, and removes them as their kubelets would."""

        def leavers() -> list[Json] | None:
            pods = self.server.request("GET", f"{self.core}/pods")["items"]
            found = [pod for pod in pods if "deletionTimestamp" in pod["metadata"]]
            return found if len(found) == count else None

        for pod in eventually(leavers, lambda: f"{count} pods to be deleted\n{self._log_tail()}"):
            self.vanish(pod)

    def vanish(self, pod: Json) -> None:
        with contextlib.suppress(Refused):
            self.server.request("DELETE", f"{self.core}/pods/{name_of(pod)}?gracePeriodSeconds=0")

    def _await_gpus(self, kind: str, count: int) -> None:
        """Returns at once if the operator is not running, or does not lead."""
        gauge = f"steadystep_cluster_gpus_{kind}"
        other = re.compile(rf"^{gauge} (?!{count}\.0$)", re.MULTILINE)  # much quicker than parsing the page
        eventually(lambda: not other.search(self.operator.get("/metrics") or ""), f"{gauge} to be {count}")

    def _log_tail(self) -> str:
        return self.operator.log.read_text()[-3000:]


def name_of(pod: Json) -> str:
    return pod["metadata"]["name"]


def uids(pods: list[Json]) -> list[str]:
    return [pod["metadata"]["uid"] for pod in pods]


def variables_of(pod: Json) -> dict[str, str]:
    trainer = next(container for container in pod["spec"]["containers"] if container["name"] == "trainer")
    return {variable["name"]: variable.get("value", "") for variable in trainer["env"]}


def condition(status: Json, kind: str) -> tuple[str, str]:
    return next((one["status"], one["reason"]) for one in status["conditions"] if one["type"] == kind)
