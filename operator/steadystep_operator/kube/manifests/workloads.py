"""What a job shows to Kueue, and what Kueue's admission adds to its pods. Pure."""

import json
from collections.abc import Sequence

from steadystep_operator.api.model import Json
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.names import owned_metadata
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.pods import ADMISSION
from steadystep_operator.kube.objects.priorities import PriorityClass
from steadystep_operator.kube.objects.workloads import KUEUE, KUEUE_VERSION, Workload

PRIORITY_LABEL = f"{KUEUE}/priority-class"


def workload_manifest(
    job: TrainingJob, template: ResolvedTemplate, name: str, replicas: int, queue: str, priority: Json
) -> Json:
    metadata = owned_metadata(job, name)
    metadata["labels"][f"{KUEUE}/job-uid"] = job.metadata.uid
    pod = {"metadata": {key: template.metadata[key] for key in ("labels", "annotations")}, "spec": template.spec}
    spec = {"queueName": queue, "podSets": [{"name": "main", "count": replicas, "template": pod}], **priority}
    return {"apiVersion": f"{KUEUE}/{KUEUE_VERSION}", "kind": "Workload", "metadata": metadata, "spec": spec}


def workload_priority(of_pods: PriorityClass, own_class: Json | None) -> Json:
    """`own_class` is the WorkloadPriorityClass that the job's label names."""
    if own_class:
        reference = {"group": KUEUE, "kind": "WorkloadPriorityClass", "name": own_class["metadata"]["name"]}
        return {"priority": own_class["value"], "priorityClassRef": reference}
    reference = {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": of_pods.name}
    return {"priority": of_pods.value, **({"priorityClassRef": reference} if of_pods.name else {})}


def admitted_template(template: ResolvedTemplate, workload: Workload, flavors: Sequence[Json]) -> ResolvedTemplate:
    """`flavors` are the specs of the workload's ResourceFlavors."""
    updates: list[Json] = [
        {"nodeSelector": one.get("nodeLabels"), "tolerations": one.get("tolerations")} for one in flavors
    ]
    updates += [*json.loads(workload.updates), {"annotations": {ADMISSION: workload.placement}}]
    spec, metadata = dict(template.spec), dict(template.metadata)
    for update in updates:
        for holder, key in ((spec, "nodeSelector"), (metadata, "labels"), (metadata, "annotations")):
            if update.get(key):
                holder[key] = {**holder.get(key, {}), **update[key]}
        if tolerations := [one for one in update.get("tolerations") or () if one not in spec.get("tolerations", ())]:
            spec["tolerations"] = [*spec.get("tolerations", ()), *tolerations]
    return template.model_copy(update={"spec": spec, "metadata": metadata})
