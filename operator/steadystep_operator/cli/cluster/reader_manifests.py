"""The pod that mounts a job's claim while none of its own does. Pure."""

from collections.abc import Sequence

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import GROUP
from steadystep_operator.kube.manifests.pod_template import OUTPUT_MOUNT
from steadystep_operator.kube.objects.jobs import ResolvedTemplate

READER = f"{GROUP}/reader"  # label: the name of the batch Job
CONTAINER = "reader"
PYTHON = ("python3", "-I", "-S", "-c")

_IDLE = "import os, signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(0)); signal.pause()"
_FROM_POD = ("imagePullSecrets", "serviceAccountName", "nodeSelector", "tolerations", "hostUsers")
_IDENTITY = ("runAsUser", "runAsGroup", "runAsNonRoot", "seLinuxOptions", "seLinuxChangePolicy", "supplementalGroups")
_NOBODY = 65532


def reader_pod(name: str, template: ResolvedTemplate, claim: str, holder: Json | None, *, non_root: bool) -> Json:
    """It has the job's image and user. `holder` is the spec of a pod whose node alone can mount the claim."""
    trainer = template.spec["containers"][template.trainer]
    container = {
        **{key: trainer[key] for key in ("image", "imagePullPolicy") if key in trainer},
        "name": CONTAINER,
        "command": [*PYTHON, _IDLE],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "128Mi"}},
        "volumeMounts": [{"name": "output", "mountPath": OUTPUT_MOUNT, "readOnly": True}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        **{key: template.spec[key] for key in _FROM_POD if key in template.spec},
        "containers": [container],
        "volumes": [{"name": "output", "persistentVolumeClaim": {"claimName": claim}}],
        "securityContext": _identity(template.spec, trainer, non_root=non_root),
        "affinity": {"nodeAffinity": template.spec.get("affinity", {}).get("nodeAffinity")},
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
    }
    if holder:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [holder["nodeName"]]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        spec |= {"affinity": {"nodeAffinity": required}, "nodeSelector": {}, "tolerations": holder.get("tolerations")}
    return {"metadata": {"name": name, "labels": {READER: name}}, "spec": spec}


def reader_job(pod: Json, seconds: int) -> Json:
    """A batch Job, since Kubernetes removes one at its deadline, which it does for no pod."""
    spec = {"template": pod, "backoffLimit": 0, "activeDeadlineSeconds": seconds, "ttlSecondsAfterFinished": 0}
    return {"metadata": pod["metadata"], "spec": spec}


def holder_of(claim: Json, pods: Sequence[Json]) -> Json | None:
    """The spec of a pod that ties the claim to its node."""
    if "ReadWriteMany" in claim["spec"]["accessModes"]:
        return None
    specs = (pod["spec"] for pod in pods if pod["spec"].get("nodeName"))
    return next((spec for spec in specs if claim["metadata"]["name"] in _claims(spec)), None)


def _claims(spec: Json) -> set[str | None]:
    return {volume.get("persistentVolumeClaim", {}).get("claimName") for volume in spec.get("volumes", ())}


def _identity(pod: Json, trainer: Json, *, non_root: bool) -> Json:
    given = pod.get("securityContext", {}) | trainer.get("securityContext", {})
    context = {key: given[key] for key in _IDENTITY if key in given} | {"seccompProfile": {"type": "RuntimeDefault"}}
    if "fsGroup" in given:  # as an fsGroup, it could make the kubelet change the owner of every file on the claim
        context["supplementalGroups"] = [*given.get("supplementalGroups", ()), given["fsGroup"]]
    if non_root:
        context |= {"runAsNonRoot": True, "runAsUser": given.get("runAsUser") or _NOBODY}
    return context
