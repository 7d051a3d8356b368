"""How a job's pods ask for their GPUs: by an extended resource, or by Dynamic Resource Allocation. Pure."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from steadystep.contract.settings import SettingError
from steadystep_operator.api.model import Json
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.names import owned_metadata, unique_name
from steadystep_operator.kube.objects.devices import DEVICES
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.resources import pod_needs, thousandths
from steadystep_operator.kube.options import OperatorOptions

_OWN_CLAIM = "steadystep-gpus"
# Such as amd.com/gpu, nvidia.com/mig-1g.10gb and the class gpu.nvidia.com, but not a share, as nvidia.com/gpumem is.
_RESOURCE = re.compile(r"[^/]+/(gpu(\.shared)?|mig-.+)")
_CLASS = re.compile(r"(^|[-.])(gpus?|mig)($|[-.])")

Claims = Mapping[str, Mapping[str, int]]  # by ResourceClaimTemplate: the devices that it asks for, by class


class Gpus(NamedTuple):
    resource: str | None  # in the allocator's terms; None for the operator's own
    devices: dict[str, int]


def is_gpu_class(name: str) -> bool:
    return _CLASS.search(name) is not None


def claim_templates(spec: Json) -> list[str]:
    names = (one.get("resourceClaimTemplateName") for one in spec.get("resourceClaims") or ())
    return [str(name) for name in names if name]


def ask_for_gpus(
    spec: Json, trainer: Json, owner: TrainingJob, options: OperatorOptions, claims: Claims, *, has_begun: bool
) -> Gpus:
    """Unless the template does so itself. Raises SettingError if it asks for another number than the job."""
    job, resources = owner.spec, trainer.setdefault("resources", {})
    asked = {**resources.get("requests", {}), **resources.get("limits", {})}
    devices = sum((Counter(claims[name]) for name in claim_templates(spec)), Counter[str]())
    own = {
        name: thousandths(str(amount)) // 1000
        for name, amount in asked.items()
        if name == options.gpu_resource or _RESOURCE.fullmatch(name)
    }
    own |= {name + DEVICES: count for name, count in devices.items() if is_gpu_class(name)}
    own = {name: count for name, count in own.items() if count}
    is_at_odds = list(own.values()) != [job.workers_per_replica] or job.device_class_name
    if own and is_at_odds and has_begun:  # under a release that let gpusPerReplica win
        own = {}
        for kind in ("requests", "limits"):
            resources.get(kind, {}).pop(options.gpu_resource, None)
    elif own and is_at_odds:
        wish = " and ".join(f"{count} of {name.removesuffix(DEVICES)}" for name, count in own.items())
        problem = f"the template asks for {wish}, but spec.gpusPerReplica is {job.gpus_per_replica}"
        raise SettingError("spec.template", f"{problem}. Ask in one place, or for that many of one kind")
    if own:
        (resource,) = own
    elif not job.gpus_per_replica:
        resource = options.gpu_resource
        if not resources.get("claims"):  # or CUDA images would see every GPU of the node
            trainer["env"].insert(0, {"name": "CUDA_VISIBLE_DEVICES", "value": ""})
    elif device_class := job.device_class_name or options.device_class:
        resource, devices[device_class] = device_class + DEVICES, job.gpus_per_replica
        spec.setdefault("resourceClaims", []).append(
            {"name": _OWN_CLAIM, "resourceClaimTemplateName": unique_name(owner)}
        )
        resources.setdefault("claims", []).append({"name": _OWN_CLAIM})
    else:
        resource = options.gpu_resource
    if job.gpus_per_replica and not resource.endswith(DEVICES):
        resources.get("requests", {}).pop(resource, None)
        resources.setdefault("limits", {})[resource] = str(job.gpus_per_replica)
    _tolerate(spec, [*([options.gpu_resource] if own or job.gpus_per_replica else []), *pod_needs(spec)])
    return Gpus(resource if own or resource != options.gpu_resource else None, dict(devices))


def own_claim_templates(job: TrainingJob, template: ResolvedTemplate) -> list[Json]:
    """The one that `ask_for_gpus` has named, if any."""
    if unique_name(job) not in claim_templates(template.spec) or not template.gpu_resource:
        return []
    exactly = {"deviceClassName": template.gpu_resource.removesuffix(DEVICES), "count": job.spec.gpus_per_replica}
    spec = {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}}
    metadata = owned_metadata(job, unique_name(job))
    return [{"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": metadata, "spec": spec}]


def _tolerate(spec: Json, resources: list[str]) -> None:
    """The taints that are named after extended resources, as the ExtendedResourceToleration admission plugin does."""
    for name in resources:
        toleration = {"key": name, "operator": "Exists", "effect": "NoSchedule"}
        if "/" in name and toleration not in spec.setdefault("tolerations", []):
            spec["tolerations"].append(toleration)
