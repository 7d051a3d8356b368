"""What a pod is given where its template says nothing, unless the cluster refuses it or gives its own. Pure."""

import copy

from steadystep_operator.api.model import Json
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.objects.jobs import ResolvedTemplate

# So that an image's user, whoever that is, may write to the claim. The number is the bundled image's.
GROUP = {"fsGroup": 65532, "fsGroupChangePolicy": "OnRootMismatch"}


def group_choices(job: TrainingJob, template: ResolvedTemplate) -> list[ResolvedTemplate]:
    """To be tried in this order, since OpenShift allows only a group of its own."""

    def with_context(context: Json) -> ResolvedTemplate:
        return template.model_copy(update={"spec": {**template.spec, "securityContext": context}})

    context = template.spec.get("securityContext", {})
    contexts = (context, template.spec["containers"][template.trainer].get("securityContext", {}))
    if context == GROUP:
        return [template, with_context({})]
    if not all(isinstance(one, dict) for one in contexts) or "fsGroup" in context:
        return [template]
    if any(one.get("runAsUser") == 0 for one in contexts) or not job.spec.checkpoint.claim_name:
        return [template]
    return [with_context(GROUP | context), template]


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
