"""Pods that ask the scheduler whether a job's pod could go on a node, before room is made there. Pure.

A probe has the job's rules and volumes, but needs no resources, has no priority and runs nothing of the job's.
"""

import copy
import json
from collections import Counter
from collections.abc import Sequence

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import JOB_LABEL
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.names import digest, owner_reference, unique_name
from steadystep_operator.kube.manifests.pods import offer_nodes
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.pods import PROBE

_RULES = ("affinity", "topologySpreadConstraints")
_KEPT = (
    *_RULES,
    *("nodeSelector", "tolerations", "schedulerName", "schedulingGates", "runtimeClassName"),
    *("securityContext", "serviceAccountName", "imagePullSecrets"),  # for admission to take it as it does the job's
)


def probe_manifests(job: TrainingJob, template: ResolvedTemplate, nodes: Sequence[str]) -> dict[str, Json]:
    """By name."""
    source, trainer = template.spec, template.spec["containers"][template.trainer]
    container = {name: trainer[name] for name in ("image", "imagePullPolicy", "securityContext") if name in trainer}
    common = {name: source[name] for name in _KEPT if name in source} | {
        "containers": [{"name": "probe", "command": ["sleep", "3600"], **container}],
        "volumes": [one for one in source.get("volumes", ()) if one.keys() & {"persistentVolumeClaim", "ephemeral"}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
    }
    labels = {**template.metadata["labels"], PROBE: job.metadata.name}
    if JOB_LABEL in json.dumps([source.get(name) for name in _RULES]):
        labels[JOB_LABEL] = job.metadata.name
    metadata = {"namespace": job.metadata.namespace, "labels": labels, "ownerReferences": [owner_reference(job)]}
    manifests = {}
    for node, count in Counter(nodes).items():
        offer_nodes(spec := copy.deepcopy(common), node)
        for name in (f"{unique_name(job)}-q{digest([spec, number], 8)}" for number in range(count)):
            manifests[name] = {"apiVersion": "v1", "kind": "Pod", "metadata": {**metadata, "name": name}, "spec": spec}
    return manifests


def asking_for_nothing(probe: Json) -> Json:
    """For a quota that takes no pod whose requests are unset."""
    zero = {"cpu": "0", "memory": "0"}
    container = {**probe["spec"]["containers"][0], "resources": {"requests": zero, "limits": zero}}
    return {**probe, "spec": {**probe["spec"], "containers": [container]}}
