"""Makes what a job owns: its pods, from its template, and its NetworkPolicy."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from steadystep.contract import env
from steadystep.contract.expansion import escape
from steadystep.contract.settings import Experiment, JobSettings
from steadystep.contract.uris import beside, is_uri
from steadystep_operator.api.model import Json
from steadystep_operator.api.names import JOB_LABEL
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.names import owned_metadata, owner_reference, unique_name
from steadystep_operator.kube.manifests.pod_template import OUTPUT_MOUNT, output_key, output_path
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.pods import DEVICE_COUNTS, MEMBER, OUTPUT, REVISION, SERIAL
from steadystep_operator.kube.objects.resources import narrow_affinity
from steadystep_operator.kube.options import OperatorPods

_MEETING_PORTS = f"{env.AGENT_PORT},{env.TORCHRUN_PORT}"
_FOR_NEIGHBOURS = {
    "karpenter.sh/do-not-disrupt": "true",
    # Workers listen on ports that are chosen as they start, and a proxy that is no native sidecar never ends.
    "traffic.sidecar.istio.io/includeInboundPorts": "",
    "traffic.sidecar.istio.io/excludeInboundPorts": _MEETING_PORTS,
    "traffic.sidecar.istio.io/excludeOutboundPorts": _MEETING_PORTS,
    "sidecar.istio.io/nativeSidecar": "true",
}


@dataclass(frozen=True)
class Launch:
    """A pod to be made."""

    serial: int
    node: str  # empty in a dry run
    replicas: int  # the size that it is started for
    node_rank: int
    product: str | None = None  # of the node's GPUs
    allow_cpu_fallback: bool = False  # not in the stored template, so that a change of it replaces no pod
    alternatives: tuple[str, ...] = ()  # nodes that the scheduler may choose instead


def pod_name(job: TrainingJob, serial: int) -> str:
    """Not random: a creation that is repeated, because its answer was lost, cannot make a second pod."""
    return f"{unique_name(job)}-{serial}"


def pod_manifest(job: TrainingJob, template: ResolvedTemplate, revision: int, launch: Launch, ours: list[Json]) -> Json:
    """`ours` are the variables that come before the user's, and that none of those can replace."""
    spec = copy.deepcopy(template.spec)
    trainer, names = spec["containers"][template.trainer], {variable["name"] for variable in ours}
    trainer["env"] = ours + [variable for variable in trainer["env"] if variable["name"] not in names]
    if launch.node:
        offer_nodes(spec, launch.node, launch.alternatives)

    annotations = {
        "kubectl.kubernetes.io/default-container": trainer["name"],
        **_FOR_NEIGHBOURS,
        **template.metadata["annotations"],
        SERIAL: str(launch.serial),
        REVISION: str(revision),
    }
    if key := output_key(job):
        annotations[OUTPUT] = key
    if template.devices:
        annotations[DEVICE_COUNTS] = ",".join(f"{name}={count}" for name, count in template.devices.items())
    metadata = {
        **template.metadata,
        "name": pod_name(job, launch.serial),
        "namespace": job.metadata.namespace,
        "labels": {**template.metadata["labels"], JOB_LABEL: job.metadata.name, MEMBER: str(launch.serial)},
        "annotations": annotations,
        "ownerReferences": [{**owner_reference(job), "blockOwnerDeletion": True}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def offer_nodes(spec: Json, node: str, alternatives: Sequence[str] = ()) -> None:
    """By affinity, and not by nodeName, so that the scheduler has the last word."""
    spec.pop("nodeName", None)
    names = [*(name for name in alternatives if name != node), node]
    fields = [{"key": "metadata.name", "operator": "In", "values": [name]} for name in names]
    narrow_affinity(spec, "matchFields", *fields)
    if names[1:]:
        rules, kind = spec["affinity"]["nodeAffinity"], "preferredDuringSchedulingIgnoredDuringExecution"
        rules[kind] = [*(rules.get(kind) or ()), {"weight": 100, "preference": {"matchFields": fields[-1:]}}]


def pod_settings(
    job: TrainingJob, template: ResolvedTemplate, experiment: Experiment, limit: int | None
) -> JobSettings:
    """`limit` is the largest micro-batch of the pod's device, if it has one of its own."""
    uri = job.spec.checkpoint.uri
    return JobSettings(
        version=JobSettings.version_for(job.spec.start_from, uri, job.spec.sharding),
        start_from=job.spec.source(lambda path: _source_folder(path, uri)),
        output_uri=uri,
        job_id=job.metadata.uid,
        experiment=experiment,
        checkpoint=template.checkpoint,
        shared_output=job.spec.checkpoint.outlives_pods,
        balance=template.balance,
        device_micro_batch_size=limit,
        resize_strategy=job.spec.resize_strategy,
        derived_env=template.derived_env,
        verification=job.spec.verification,
        sharding=job.spec.sharding,
        step_timeout_seconds=template.step_timeout_seconds,
    )


def _source_folder(path: str, output_uri: str | None) -> str:
    if is_uri(path) or path.startswith("/"):
        return path
    return beside(output_uri, path) if output_uri else str(PurePosixPath(OUTPUT_MOUNT, path))


def pod_env(
    job: TrainingJob, template: ResolvedTemplate, launch: Launch, settings: JobSettings, plumbing: Mapping[str, str]
) -> list[Json]:
    values = {
        **job.spec.plan_env(launch.replicas, launch.node_rank, settings.device_micro_batch_size),
        env.OUTPUT_DIR: OUTPUT_MOUNT if settings.output_uri else str(PurePosixPath(OUTPUT_MOUNT, output_path(job))),
        env.SETTINGS: settings.model_dump_json(),
        **plumbing,
    }
    if (job.spec.gpus_per_replica or template.gpu_resource) and not launch.allow_cpu_fallback:
        values[env.NEEDS_GPU] = "1"
    return [{"name": name, "value": escape(value)} for name, value in values.items()]


def network_policy(job: TrainingJob, operator: OperatorPods) -> Json:
    """Workers meet on ports that are chosen as they start, so the job's own pods may reach any."""
    labels = {JOB_LABEL: job.metadata.name}
    operator_pods = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator.namespace}},
        "podSelector": {"matchLabels": {operator.label: operator.value}},
    }
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owned_metadata(job, unique_name(job)),
        "spec": {
            "podSelector": {"matchLabels": labels},
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": {"matchLabels": labels}}]},
                {"from": [operator_pods], "ports": [{"protocol": "TCP", "port": env.AGENT_PORT}]},
            ],
        },
    }
