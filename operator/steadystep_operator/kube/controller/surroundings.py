"""Puts together what the cache and a job's lookups say about its next pod, and what stands in its way."""

from collections.abc import Iterator
from dataclasses import replace

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.controller.lookups import Lookups
from steadystep_operator.kube.manifests.gpus import is_gpu_class
from steadystep_operator.kube.manifests.workloads import PRIORITY_LABEL, admitted_template
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.observation import Observation, Surroundings


def surroundings_of(seen: Observation, cache: Cache, lookups: Lookups, gpu_resource: str) -> Surroundings:
    job, template = seen.job, seen.internal.template
    dry_run, volumes = lookups.dry_run(template), lookups.volumes(template)
    template = dry_run.template if dry_run else template
    if template and seen.admission and (workload := seen.admission.next):
        flavors = (lookups.value("resourceflavors", name) for name in workload.flavors)
        template = admitted_template(template, workload, [flavor.get("spec", {}) for flavor in flavors if flavor])
    unshared = {claim.name for claim in volumes if claim.is_for_one_node} if seen.lacks_pods else set()
    pods = (pod for pod in cache.pods.values() if pod.namespace == job.metadata.namespace) if unshared else ()
    users = (pod.usage for pod in pods if pod.job_uid != job.metadata.uid and unshared.intersection(pod.volume_claims))
    return Surroundings(
        template=template,
        admitted=dry_run.admitted if dry_run else None,
        volumes=volumes,
        volume_nodes=tuple(sorted({usage.node for usage in users if usage})),
        other_gpus=_other_gpus(job, template, cache, gpu_resource) if seen.lacks_pods else "",
        is_repelled=seen.lacks_pods and cache.may_be_repelled(job.metadata.namespace),
        probes=cache.probes(job.metadata.uid),
        can_probe=lookups.can_probe,
    )


def obstacles(seen: Observation, cache: Cache, lookups: Lookups) -> Iterator[Problem]:
    job, template = seen.job, seen.internal.template
    for claim in seen.surroundings.volumes:
        field = "spec.checkpoint.claimName" if claim.name == job.spec.checkpoint.claim_name else "spec.template"
        if claim.phase is None:  # a pending one may be waiting for its first pod
            yield Problem(Reason.CLAIM_NOT_FOUND, f"{field}: there is no claim {claim.name} in this namespace")
        elif claim.phase == "Lost":
            yield Problem(Reason.CLAIM_NOT_BOUND, f"the claim {claim.name} has lost its volume")
    if not seen.lacks_pods:
        return
    for wanted in template.devices if template else ():
        if all(wanted != one.name for one in cache.device_classes.values()):
            yield Problem(Reason.DEVICES_NOT_FOUND, f"this cluster has no DeviceClass {wanted} in resource.k8s.io/v1")
    if (dry_run := lookups.dry_run(template)) and dry_run.refusal:
        yield dry_run.refusal
    named = [("WorkloadPriorityClass", "workloadpriorityclasses", (job.metadata.labels or {}).get(PRIORITY_LABEL))]
    if seen.admission and seen.admission.next:
        named += [("ResourceFlavor", "resourceflavors", name) for name in seen.admission.next.flavors]
    for kind, plural, name in named if seen.admission else ():
        if name and lookups.value(plural, name) is None:
            yield Problem(Reason.KUEUE_UNUSABLE, f"there is no {kind} {name}")


def with_claim_problem(pod: WorkerPod, lookups: Lookups, template: ResolvedTemplate | None) -> WorkerPod:
    """No other node would do better for a pod that waits for its claim."""
    unbound = [] if pod.unschedulable_since is None else [one for one in lookups.volumes(template) if not one.bound]
    if not unbound:
        return pod
    detail = pod.problem.message if pod.problem else ""
    if "unbound" not in detail and "persistent volumes" not in detail:
        return pod
    message = f"the claim {unbound[0].name} is not bound to a volume. {detail}"
    since = None if "unbound" in detail else pod.unschedulable_since
    return replace(pod, problem=Problem(Reason.CLAIM_NOT_BOUND, message), unschedulable_since=since)


def _other_gpus(job: TrainingJob, template: ResolvedTemplate | None, cache: Cache, resource: str) -> str:
    classes = sorted(one.name for one in cache.device_classes.values() if is_gpu_class(one.name))
    if not (classes and template and job.spec.gpus_per_replica) or template.gpu_resource:
        return ""
    return "" if any(node.empty.capacity.get(resource) for node in cache.nodes.values()) else " or ".join(classes)
