"""The commands and the TrainingJobs of an examination. Pure."""

from dataclasses import dataclass
from pathlib import PurePath

from steadystep.contract import env
from steadystep.contract.doctor import MODULE
from steadystep_operator.api.model import Json
from steadystep_operator.api.names import API_VERSION, GROUP, JOB_LABEL, KIND
from steadystep_operator.api.template import TRAINER, PodTemplate

LABELS = {f"{GROUP}/doctor": "true"}
PEER = f"{GROUP}/peer"  # annotation: where the other probe listens

_PEER_FOLDER = "/steadystep/doctor"
_MICRO_BATCH_SIZE = 4
_GRACE_SECONDS = 10
_TTL_SECONDS = 600  # in case the doctor is killed


@dataclass(frozen=True)
class Shape:
    """What the doctor's replicas are like."""

    gpus: int
    seconds: int  # after which its processes end themselves
    template: PodTemplate | None = None
    claim: str | None = None
    python: str = "python"

    @property
    def workers(self) -> int:
        return max(1, self.gpus)

    @property
    def trainer(self) -> str:
        return (self.template or PodTemplate()).trainer_container().name

    def command(self, *arguments: str) -> list[str]:
        return [self.python, "-m", MODULE, f"--seconds={self.seconds}", *arguments]

    def probe_command(self, side: int, folder: PurePath, peer: PurePath) -> list[str]:
        options = {"side": side, "workers": self.workers, "folder": folder, "peer": peer}
        return self.command("probe", *(f"--{name}={value}" for name, value in options.items()))


def probe_job(name: str, shape: Shape, side: int, folder: PurePath) -> Json:
    """A job of one pod. Its annotation reaches it as a file, which takes neither DNS nor shared storage."""
    job, trainer = _job(name, shape, shape.probe_command(side, folder, PurePath(_PEER_FOLDER, "peer")))
    job["spec"]["resizeStrategy"] = "Recreate"
    trainer["env"].append({"name": env.HOST, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    trainer["volumeMounts"] = [*(trainer.get("volumeMounts") or ()), {"name": "doctor", "mountPath": _PEER_FOLDER}]
    file = {"path": "peer", "fieldRef": {"fieldPath": f"metadata.annotations['{PEER}']"}}
    pod = pod_spec(job)
    pod["volumes"] = [*(pod.get("volumes") or ()), {"name": "doctor", "downwardAPI": {"items": [file]}}]
    return job


def training_job(name: str, shape: Shape) -> Json:
    job, trainer = _job(name, shape, shape.command("train"))
    trainer["env"].append({"name": env.NO_LOGS, "value": "1"})  # they would bring back the folder that it removes
    job["spec"]["reproducibility"] = "Bitwise"
    job["spec"]["learningRate"] = {"schedule": "Cosine", "peak": 0.003, "warmupSteps": 10}
    return job


def keep_pods_apart(job: Json) -> None:
    selector = {"matchLabels": {JOB_LABEL: job["metadata"]["name"]}}
    rules = [{"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}]
    # In place of the template's own rules about pods, which may want them together.
    affinity = {"podAffinity": None, "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": rules}}
    pod_spec(job)["affinity"] = (pod_spec(job).get("affinity") or {}) | affinity


def pod_spec(job: Json) -> Json:
    spec: Json = job["spec"]["template"]["spec"]
    return spec


def _job(name: str, shape: Shape, command: list[str]) -> tuple[Json, Json]:
    """Also returns its trainer container."""
    given = shape.template or PodTemplate()
    template = given.model_dump(exclude_none=True)
    pod = template["spec"]
    pod["containers"] = pod["containers"] or [{"name": TRAINER, "env": []}]
    pod["terminationGracePeriodSeconds"] = _GRACE_SECONDS
    trainer = pod["containers"][given.spec.trainer_index]
    trainer |= {"command": command, "args": []}
    spec = {
        "gpusPerReplica": shape.gpus,
        # An odd number of micro-batches for each worker of one replica, so that two cannot share them evenly.
        "batch": {"globalSize": 5 * shape.workers * _MICRO_BATCH_SIZE, "maxMicroSize": _MICRO_BATCH_SIZE},
        "duration": {"steps": 10**6},  # the script stops it
        "checkpoint": {"claimName": shape.claim} if shape.claim else {},
        "backoffLimit": 0,
        "ttlSecondsAfterFinished": _TTL_SECONDS,
        "template": template,
    }
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": name, "labels": LABELS},
        "spec": spec,
    }, trainer
