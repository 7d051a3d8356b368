"""The claim that holds the jobs' output, read through a pod, as on any cluster."""

import json
from dataclasses import dataclass

import yaml

from e2e.tests.jobs import EXAMPLE, Namespace

CLAIM = "runs"


@dataclass(frozen=True)
class Claim:
    namespace: Namespace
    image: str

    @classmethod
    def create(cls, namespace, image, storage_class):
        claim, _job = yaml.safe_load_all(EXAMPLE.read_text())
        if storage_class:
            claim["spec"]["storageClassName"] = storage_class
        namespace.create(claim)
        created = cls(namespace, image)
        created.start_reader()
        return created

    def start_reader(self):
        """In place of any earlier one."""
        namespace = self.namespace
        namespace.kubectl("delete", "pod/reader", "--ignore-not-found", "--force")
        container = {
            "name": "reader",
            "image": self.image,
            "command": ["sleep", "infinity"],
            "workingDir": "/runs",
            "volumeMounts": [{"name": "runs", "mountPath": "/runs"}],
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": CLAIM}}],
            "securityContext": {"fsGroup": 65532},
            "terminationGracePeriodSeconds": 1,
        }
        namespace.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "reader"}, "spec": spec})
        namespace.kubectl("wait", "--for=condition=Ready", "pod/reader", "--timeout=5m")

    def run(self, *command):
        """Runs a command in the claim's top folder, and raises unless it exits 0."""
        return self.namespace.kubectl("exec", "reader", "--", *command)

    def steps(self, path):
        return [json.loads(line) for line in self.run("cat", f"{path}/steps.jsonl").splitlines()]

    def weights_hash(self, path):
        return json.loads(self.run("cat", f"{path}/completed.json"))["weightsSha256"]
