"""TrainingJobs as their owner sees them: through kubectl."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from e2e.harness.access import Access
from e2e.harness.locations import REPOSITORY
from e2e.harness.programs import wait_for
from e2e.tests.proxy import read_json

EXAMPLE = REPOSITORY / "examples/cluster.yaml"
IN_POD = Path(__file__).parent / "in_pod"
POLLED_PATHS = "/(api/v1|apis/steadystep.dev/v1alpha1)/namespaces/{}/(pods|trainingjobs/[^/]+)"


@dataclass(frozen=True)
class Namespace:
    access: Access
    name: str
    proxy: str  # the address at which POLLED_PATHS can be read

    def kubectl(self, *arguments, stdin=""):
        return self.access.kubectl(f"--namespace={self.name}", *arguments, stdin=stdin)

    def get(self, *arguments):
        return self.access.get(f"--namespace={self.name}", *arguments)

    def read(self, api, path):
        return read_json(f"http://{self.proxy}/{api}/namespaces/{self.name}/{path}")

    def create(self, manifest):
        self.kubectl("create", "--filename=-", stdin=json.dumps(manifest))


@dataclass(frozen=True)
class Worker:
    """Equal at two times only if neither the pod nor its training process was started again."""

    pod: str
    uid: str
    node: str
    pid: int
    started: int


@dataclass(frozen=True)
class Job:
    namespace: Namespace
    name: str

    def status(self):
        return self.namespace.read("apis/steadystep.dev/v1alpha1", f"trainingjobs/{self.name}").get("status", {})

    def pods(self):
        """Oldest first."""
        pods = self.namespace.read("api/v1", f"pods?labelSelector=steadystep.dev/job={self.name}")["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def running_pods(self):
        return [pod for pod in self.pods() if pod["status"]["phase"] not in ("Succeeded", "Failed")]

    def workers(self):
        workers = []
        for pod in self.running_pods():
            name = pod["metadata"]["name"]
            pid, started = map(int, self.namespace.kubectl(*_in_pod(name, "find_worker.py")).split())
            workers.append(Worker(name, pod["metadata"]["uid"], pod["spec"]["nodeName"], pid, started))
        return workers

    def command(self, name, *options):
        """The words that run `steadystep NAME` on this job."""
        program, scope = (sys.executable, "-m", "steadystep_operator.cli.main"), f"--namespace={self.namespace.name}"
        return self.namespace.access.command(*program, name, self.name, scope, *options)

    def scale(self, replicas):
        self.namespace.kubectl("scale", "trainingjob", self.name, f"--replicas={replicas}")

    def delete(self):
        self.namespace.kubectl("delete", "trainingjob", self.name, "--ignore-not-found")
        wait_for(f"the pods of {self.name} to go", lambda: not self.pods())

    def wait_until(self, what, condition):
        """The first status that meets the condition. A job that ends without meeting it fails the test at once."""

        def probe():
            status = self.status()
            if condition(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), f"{self.name} ended before {what}: {status}"
            return None

        return wait_for(f"{self.name}: {what}", probe, interval=0.2)

    def wait_until_training(self, replicas):
        """Returns once there are just so many pods, and they have made a step together."""

        def settled(status):
            return status.get("phase") == "Running" and status.get("worldSize") == len(self.running_pods()) == replicas

        step = self.wait_until(f"it runs on {replicas}", settled).get("step", 0)
        return self.wait_until("it makes a step", lambda status: settled(status) and status.get("step", 0) > step)

    def wait_until_succeeded(self):
        self.namespace.kubectl("wait", "--for=condition=Succeeded", f"trainingjob/{self.name}", "--timeout=10m")
        return self.status()

    @contextmanager
    def slowed_down(self, worker):
        """Keeps a job of any script from finishing meanwhile, however fast the machine is."""
        arguments = (f"--namespace={self.namespace.name}", *_in_pod(worker.pod, "brake.py"), worker.pid)
        with subprocess.Popen(self.namespace.access.command("kubectl", *arguments), stdin=subprocess.PIPE):
            yield


def _in_pod(pod, script):
    return "exec", "--stdin", pod, "--container=trainer", "--", "python", "-c", (IN_POD / script).read_text()
