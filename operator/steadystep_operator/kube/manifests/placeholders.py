"""Pending pods that show a node autoscaler what a job lacks. Pure.

They name the operator as their scheduler, which only ever calls them unschedulable. So they never run, hold no GPU and
preempt nothing, and the room that an autoscaler adds is shared out like any other.
"""

import copy
from collections.abc import Mapping

from steadystep_operator.allocation.snapshot import HOST
from steadystep_operator.api.model import Json, timestamp
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.names import digest, owner_reference, unique_name
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.pods import PLACEHOLDER

SCHEDULER = "steadystep-placeholder"


def placeholder_manifests(
    job: TrainingJob, template: ResolvedTemplate, count: int, home: Mapping[str, str] | None
) -> dict[str, Json]:
    """By name. `home` has the labels of a node that the job is on."""
    spec, within = copy.deepcopy(template.spec), template.within
    if spec.get("nodeName") or (within == HOST and home is not None):
        return {}  # no new node would help
    own = {PLACEHOLDER: job.metadata.name}
    spec["schedulerName"] = SCHEDULER
    spec.pop("schedulingGates", None)
    if within and home is not None:
        spec["nodeSelector"] = {**(spec.get("nodeSelector") or {}), within: home.get(within, "")}
    elif within:
        affinity = spec["affinity"] = spec.get("affinity") or {}
        rules = affinity["podAffinity"] = affinity.get("podAffinity") or {}
        kind = "requiredDuringSchedulingIgnoredDuringExecution"
        rules[kind] = [*(rules.get(kind) or ()), {"labelSelector": {"matchLabels": own}, "topologyKey": within}]

    # The spec is in the name, so that outdated ones are replaced.
    shape = digest(spec)
    metadata = {
        "namespace": job.metadata.namespace,
        "labels": {**template.metadata["labels"], **own},
        "annotations": template.metadata["annotations"],
        "ownerReferences": [owner_reference(job)],
    }
    return {
        name: {"apiVersion": "v1", "kind": "Pod", "metadata": {**metadata, "name": name}, "spec": spec}
        for name in (f"{unique_name(job)}-p{shape}-{number}" for number in range(count))
    }


def unschedulable(now: float) -> Json:
    """The condition that autoscalers look for."""
    return {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "stands for a replica that its TrainingJob has no room for; it is removed when there is room",
        "lastTransitionTime": timestamp(now),
    }
