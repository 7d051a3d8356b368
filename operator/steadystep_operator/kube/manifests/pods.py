"""Makes what a job owns: its pods, from its template, its NetworkPolicy and its Service."""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import PurePosixPath

from steadystep.contract import env
from steadystep.contract.expansion import escape
from steadystep_operator.api.names import API_VERSION, JOB_LABEL, KIND
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.pod_template import OUTPUT_MOUNT, ResolvedTemplate, output_key, output_path
from steadystep_operator.kube.objects.pods import OUTPUT, REVISION, SERIAL
from steadystep_operator.kube.objects.resources import Json, narrow_affinity
from steadystep_operator.kube.options import OperatorPods

_NAME_PREFIX_LENGTH = 44  # with the rest, a name stays within a host name's 63 characters


@dataclass(frozen=True)
class Launch:
    """A pod to be made."""

    serial: int
    node: str
    replicas: int  # the size that it is started for
    node_rank: int
    product: str | None = None  # of the node's GPUs


def pod_name(job: TrainingJob, serial: int) -> str:
    """Not random: a creation that is repeated, because its answer was lost, cannot make a second pod."""
    return f"{unique_name(job)}-{serial}"


def pod_manifest(job: TrainingJob, template: ResolvedTemplate, revision: int, launch: Launch, token: str) -> Json:
    name = pod_name(job, launch.serial)
    spec = copy.deepcopy(template.spec)
    trainer = spec["containers"][template.trainer]
    ours = _variables(job, template, launch, token)
    names = {variable["name"] for variable in ours}
    trainer["env"] = ours + [variable for variable in trainer["env"] if variable["name"] not in names]
    # By affinity, not nodeName, so that kube-scheduler still has its say.
    narrow_affinity(spec, "matchFields", {"key": "metadata.name", "operator": "In", "values": [launch.node]})
    spec.pop("nodeName", None)
    if job.spec.recreates:
        spec |= {"hostname": name, "subdomain": _service_name(job)}

    annotations = {
        "kubectl.kubernetes.io/default-container": trainer["name"],
        **template.metadata["annotations"],
        SERIAL: str(launch.serial),
        REVISION: str(revision),
    }
    if key := output_key(job):
        annotations[OUTPUT] = key
    metadata = {
        **template.metadata,
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": {**template.metadata["labels"], JOB_LABEL: job.metadata.name},
        "annotations": annotations,
        "ownerReferences": [{**owner_reference(job), "blockOwnerDeletion": True}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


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
        "metadata": _owned(job, unique_name(job)),
        "spec": {
            "podSelector": {"matchLabels": labels},
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": {"matchLabels": labels}}]},
                {"from": [operator_pods], "ports": [{"protocol": "TCP", "port": env.AGENT_PORT}]},
            ],
        },
    }


def headless_service(job: TrainingJob) -> Json:
    """Under Recreate, gives the first pod a name that the others can be told before it has an address."""
    spec = {"clusterIP": "None", "selector": {JOB_LABEL: job.metadata.name}, "publishNotReadyAddresses": True}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _owned(job, _service_name(job)), "spec": spec}


def _owned(job: TrainingJob, name: str) -> Json:
    labels, owners = {JOB_LABEL: job.metadata.name}, [owner_reference(job)]
    return {"name": name, "namespace": job.metadata.namespace, "labels": labels, "ownerReferences": owners}


def unique_name(job: TrainingJob) -> str:
    prefix = job.metadata.name[:_NAME_PREFIX_LENGTH].replace(".", "-").rstrip("-")
    return f"{prefix}-{hashlib.sha256(job.metadata.uid.encode()).hexdigest()[:8]}"


def owner_reference(job: TrainingJob) -> Json:
    metadata = job.metadata
    return {"apiVersion": API_VERSION, "kind": KIND, "name": metadata.name, "uid": metadata.uid, "controller": True}


def _variables(job: TrainingJob, template: ResolvedTemplate, launch: Launch, token: str) -> list[Json]:
    spec, experiment = job.spec, job.spec.experiment()
    limit = template.product_limits.get(launch.product or "")
    if spec.recreates and template.product_limits:  # all its workers make the same passes, on whatever device
        limit = min(filter(None, [*template.product_limits.values(), experiment.max_micro_batch_size]))
    on_device = experiment.model_copy(update={"max_micro_batch_size": limit}) if limit else experiment
    in_force = {"checkpoint": template.checkpoint, "balance": template.balance, "derived_env": template.derived_env}
    of_pod = {
        "experiment": on_device if spec.recreates else experiment,
        "shared_output": spec.checkpoint.claim_name is not None,
        "device_micro_batch_size": limit,
    }
    settings = spec.job_settings(job.metadata.uid).model_copy(update={**in_force, **of_pod})
    values = {
        **env.plan_env(on_device, launch.replicas, spec.workers_per_replica, launch.node_rank, exact=spec.recreates),
        env.OUTPUT_DIR: str(PurePosixPath(OUTPUT_MOUNT, output_path(job))),
        env.SETTINGS: settings.model_dump_json(),
    }
    if spec.recreates:
        first = f"{pod_name(job, launch.serial - launch.node_rank)}.{_service_name(job)}"
        values |= env.torchrun_env(
            launch.replicas, spec.workers_per_replica, launch.node_rank, first, env.TORCHRUN_PORT
        )
        return _literal(values)
    values |= {
        env.TOKEN: token,
        env.MEMBER: pod_name(job, launch.serial),
        env.NODE_RANK: str(launch.node_rank),
        env.REPORT_FILE: str(template.spec["containers"][template.trainer]["terminationMessagePath"]),
    }
    return [*_literal(values), {"name": env.HOST, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]


def _literal(values: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": escape(value)} for name, value in values.items()]


def _service_name(job: TrainingJob) -> str:
    return f"tj-{unique_name(job)}"  # it must begin with a letter
