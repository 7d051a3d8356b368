"""Jobs that run a user's own script, from a ConfigMap and with a sidecar."""

from dataclasses import dataclass

from e2e.tests.claim import CLAIM, Claim
from e2e.tests.jobs import Job, Namespace

STEPS = 400


@dataclass(frozen=True)
class Script:
    """Makes jobs that run in_pod/train.py. Each writes to the folder of its name."""

    namespace: Namespace
    claim: Claim
    image: str
    config_map: str = "script"

    def start(
        self, name, *, replicas, env=None, program="train.py", runner="python", priority=None, labels=None, **spec
    ):
        variables = {"HURRY": "$(STEADYSTEP_OUTPUT_DIR)/hurry", **(env or {})}
        trainer = {
            "name": "trainer",
            "image": self.image,
            "command": [runner, f"/script/{program}"],
            "env": [{"name": key, "value": value} for key, value in variables.items()],
            "volumeMounts": [{"name": "script", "mountPath": "/script"}],
        }
        sidecar = {"name": "sidecar", "image": self.image, "command": ["sh", "-c", "trap exit TERM; sleep 1d & wait"]}
        pod = {
            "containers": [sidecar, trainer],
            "volumes": [{"name": "script", "configMap": {"name": self.config_map}}],
        }
        pod |= {"priorityClassName": priority} if priority else {}
        defaults = {
            "replicas": replicas,
            "batch": {"globalSize": 24, "maxMicroSize": 8},
            "duration": {"steps": STEPS},
            "learningRate": {"schedule": "Linear", "peak": 0.01},
            "reproducibility": "Bitwise",
            "checkpoint": {"claimName": CLAIM, "path": name},
            "template": {"metadata": {"labels": {"team": "vision"}}, "spec": pod},
        }
        self.namespace.create(
            {
                "apiVersion": "steadystep.dev/v1alpha1",
                "kind": "TrainingJob",
                "metadata": {"name": name, "labels": labels or {}},
                "spec": defaults | spec,
            }
        )
        return Job(self.namespace, name)

    def finish(self, job):
        self.claim.run("touch", f"{job.name}/hurry")
        return job.wait_until_succeeded()

    def assert_same_bits(self, job, other):
        assert f"match in all {STEPS} steps" in self.claim.run("steadystep", "compare", job.name, other.name)
        assert self.claim.weights_hash(job.name) == self.claim.weights_hash(other.name)
