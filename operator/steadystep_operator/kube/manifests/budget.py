"""A job's PodDisruptionBudget. Pure."""

from typing import NamedTuple

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import JOB_LABEL
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.names import owned_metadata, unique_name
from steadystep_operator.kube.objects.pods import MEMBER


class Budget(NamedTuple):
    min_available: int
    joiners: tuple[int, ...]  # the serials of pods that Kubernetes may call ready, though they do not train yet


def budget_manifest(job: TrainingJob, budget: Budget) -> Json:
    selector: Json = {"matchLabels": {JOB_LABEL: job.metadata.name}}
    if budget.joiners:
        selector["matchExpressions"] = [{"key": MEMBER, "operator": "NotIn", "values": list(map(str, budget.joiners))}]
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owned_metadata(job, unique_name(job)),
        "spec": {
            "minAvailable": budget.min_available,
            "selector": selector,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }
