"""What a pod is given where its template says nothing, unless the cluster refuses it or gives its own. Pure."""

import copy

from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.objects.jobs import ResolvedTemplate

_GROUP = 65532  # the bundled image's


def with_group(job: TrainingJob, template: ResolvedTemplate, *, is_bundled: bool) -> ResolvedTemplate | None:
    """So that an image's user, whoever that is, may write to the claim. OpenShift allows only a group of its own."""
    context = template.spec.get("securityContext", {})
    contexts = (context, template.spec["containers"][template.trainer].get("securityContext", {}))
    if not all(isinstance(one, dict) for one in contexts) or "fsGroup" in context:
        return None
    if any(one.get("runAsUser") == 0 for one in contexts) or not (job.spec.checkpoint.claim_name or is_bundled):
        return None
    context = {"fsGroup": _GROUP, "fsGroupChangePolicy": "OnRootMismatch", **context}
    return template.model_copy(update={"spec": {**template.spec, "securityContext": context}})


def with_requests(job: TrainingJob, template: ResolvedTemplate) -> ResolvedTemplate:
    """For the bundled trainer: a pod with none is the first that a kubelet evicts."""
    spec, workers = copy.deepcopy(template.spec), job.spec.workers_per_replica
    resources = spec["containers"][template.trainer].setdefault("resources", {})
    resources["requests"] = {
        "cpu": f"{100 * workers}m",
        "memory": f"{512 * workers}Mi",
        **resources.get("requests", {}),
    }
    return template.model_copy(update={"spec": spec})
