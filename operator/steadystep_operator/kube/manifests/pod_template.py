"""What all pods of a job have in common: the user's template, with what Steadystep adds to it."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from steadystep.contract.settings import SettingError
from steadystep_operator.api.model import Json
from steadystep_operator.api.names import CODE_CONTAINER, PRODUCT_LABEL
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.template import PodTemplate, text_problem
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.defaults import GROUP
from steadystep_operator.kube.manifests.gpus import Claims, ask_for_gpus, claim_templates
from steadystep_operator.kube.objects.jobs import ResolvedTemplate
from steadystep_operator.kube.objects.quotas import pod_footprint
from steadystep_operator.kube.objects.resources import (
    depends_on_other_pods,
    host_ports,
    narrow_affinity,
    pod_constraints,
)
from steadystep_operator.kube.objects.volumes import claim_names
from steadystep_operator.kube.options import OperatorOptions

OUTPUT_MOUNT = "/steadystep/output"
GRACE_SECONDS = 120  # to finish a step and write a checkpoint


def output_path(job: TrainingJob) -> str:
    """Within the claim, or else a URI."""
    if uri := job.spec.checkpoint.uri:
        return uri.rstrip("/")
    return str(PurePosixPath(job.spec.checkpoint.path or f"{job.metadata.name}-{job.metadata.uid}"))


def output_place(job: TrainingJob) -> str:
    """For a message."""
    claim = job.spec.checkpoint.claim_name
    return f"{output_path(job)} on the claim {claim}" if claim else output_path(job)


def output_key(job: TrainingJob) -> str | None:
    """The same for two jobs of a namespace that write to the same folder."""
    claim = job.spec.checkpoint.claim_name
    return f"{claim}/{output_path(job)}" if claim else job.spec.checkpoint.uri


def resolve_template(
    job: TrainingJob,
    options: OperatorOptions,
    prepare: Callable[[Json], None],
    claims: Claims | None = None,
    *,
    has_begun: bool = False,
) -> ResolvedTemplate | Problem:
    """`prepare` makes the strategy's changes to the trainer container."""
    container = job.spec.trainer_container()
    if problem := text_problem(job.spec.template):
        return Problem(Reason.INVALID_TEMPLATE, problem)
    if problem := job.spec.command_problem():
        return Problem(Reason.INVALID_COMMAND, problem)
    if not container.image and not options.trainer_image:
        return Problem(Reason.NO_IMAGE, "the trainer container has no image, and the operator has no --trainer-image")
    try:
        if missing := [name for name in wanted_claims(job) if name not in (claims or {})]:
            return Problem(
                Reason.DEVICES_NOT_FOUND, f"there is no ResourceClaimTemplate {missing[0]} in this namespace"
            )
        template = _resolve(job, options, prepare, claims or {}, has_begun)
        # As the allocator will, in the one allocation that serves every job.
        for read in (pod_footprint, host_ports, claim_names, depends_on_other_pods):
            read(template.spec)
        hash(pod_constraints(template.spec))
    except SettingError as error:
        return Problem(Reason.INVALID_TEMPLATE, str(error))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        # The CRD keeps most of a template unchecked, so any value can have any shape.
        return Problem(Reason.INVALID_TEMPLATE, f"spec.template.spec is not a valid pod spec: {error}")
    return template


def wanted_claims(job: TrainingJob) -> list[str]:
    """The ResourceClaimTemplates that must be read before its template can be resolved."""
    try:
        return claim_templates(job.spec.template.spec.model_extra or {}) if job.spec.template else []
    except (AttributeError, TypeError):
        return []  # resolving names the mistake


def _resolve(
    job: TrainingJob, options: OperatorOptions, prepare: Callable[[Json], None], claims: Claims, has_begun: bool
) -> ResolvedTemplate:
    template = job.spec.template or PodTemplate()
    container = job.spec.trainer_container()
    spec = _without_nulls(template.spec.model_dump())
    trainer = _without_nulls(container.model_dump())
    index = template.spec.trainer_index
    spec["containers"][index : index + 1] = [trainer]

    if not container.image:
        _use_bundled_image(spec, trainer, options)
    elif container.image == options.trainer_image and not _asks_for_root(spec):
        _restrict(spec, trainer)
    prepare(trainer)
    trainer.setdefault("terminationMessagePath", "/dev/termination-log")
    trainer.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    spec["restartPolicy"] = "Never"
    spec.setdefault("terminationGracePeriodSeconds", GRACE_SECONDS)
    gpus = ask_for_gpus(spec, trainer, job, options, claims, has_begun=has_begun)
    _complete_init_containers(spec, trainer)
    _mount_shared_memory(spec, trainer)
    _mount_output(spec, trainer, job.spec.checkpoint.claim_name)
    batch = job.spec.batch
    limits = batch.max_micro_size_by_product or {}
    if job.spec.reproducibility == "Bitwise":
        # Every device must take the same micro-batches.
        if small := sorted(product for product, limit in limits.items() if limit < (batch.max_micro_size or 0)):
            narrow_affinity(spec, "matchExpressions", {"key": PRODUCT_LABEL, "operator": "NotIn", "values": small})
        limits = {}
    return ResolvedTemplate(
        metadata=template.metadata.model_dump(include={"labels", "annotations", "finalizers"}),
        spec=spec,
        trainer=index,
        checkpoint=job.spec.checkpoint_policy(),
        balance=batch.balance,
        product_limits=limits,
        within=job.spec.placement.within,
        derived_env=job.spec.derived_env(),
        step_timeout_seconds=job.spec.step_timeout_seconds,
        gpu_resource=gpus.resource,
        devices=gpus.devices,
    )


def _without_nulls(value: Any) -> Any:
    """In a pod, a key that YAML leaves empty is unset. In a template, the API server keeps it."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _use_bundled_image(spec: Json, trainer: Json, options: OperatorOptions) -> None:
    trainer["image"] = options.trainer_image
    if options.trainer_image_pull_policy:
        trainer.setdefault("imagePullPolicy", str(options.trainer_image_pull_policy))
    spec.setdefault("securityContext", dict(GROUP))
    _restrict(spec, trainer)
    others = [one for one in spec.get("initContainers", ()) if one["name"] != CODE_CONTAINER]
    if len(spec["containers"]) == 1 and not others and "serviceAccountName" not in spec:
        spec.setdefault("automountServiceAccountToken", False)


def _asks_for_root(spec: Json) -> bool:
    return bool(spec.get("securityContext", {}).get("runAsUser") == 0)


def _restrict(spec: Json, trainer: Json) -> None:
    """The settings that the `restricted` Pod Security level asks for, wherever the template has none."""
    pod_context = spec.get("securityContext", {})
    restricted: Json = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    if "seccompProfile" not in pod_context:
        restricted["seccompProfile"] = {"type": "RuntimeDefault"}
    if "runAsNonRoot" not in pod_context and not _asks_for_root(spec):
        restricted["runAsNonRoot"] = True
    trainer.setdefault("securityContext", restricted)


def _complete_init_containers(spec: Json, trainer: Json) -> None:
    """One with no image runs as the trainer does, whose image only the operator may know."""
    # A quota may demand these of every container. They add nothing, since the two never run at once.
    size = {
        kind: {name: amounts[name] for name in ("cpu", "memory", "ephemeral-storage") if name in amounts}
        for kind in ("requests", "limits")
        if (amounts := trainer["resources"].get(kind))
    }
    inherited = {key: trainer[key] for key in ("image", "imagePullPolicy", "securityContext") if key in trainer}
    for container in spec.get("initContainers", ()):
        if "image" not in container:
            container.update({"resources": size} | inherited | container)


def _mount_shared_memory(spec: Json, trainer: Json) -> None:
    mounts = trainer.setdefault("volumeMounts", [])
    if all(PurePosixPath(mount["mountPath"]) != PurePosixPath("/dev/shm") for mount in mounts):
        spec.setdefault("volumes", []).append({"name": "steadystep-shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "steadystep-shm", "mountPath": "/dev/shm"})


def _mount_output(spec: Json, trainer: Json, claim: str | None) -> None:
    volumes = spec.setdefault("volumes", [])
    source: Json = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    # A pod with two volumes of one claim can hang in the kubelet, so the template's own is used if it can be written.
    own = [
        volume["name"]
        for volume in volumes
        if claim
        and volume.get("persistentVolumeClaim", {}).get("claimName") == claim
        and not volume["persistentVolumeClaim"].get("readOnly")
    ]
    if not own:
        volumes.append({"name": "steadystep-output", **source})
    trainer["volumeMounts"].append({"name": own[0] if own else "steadystep-output", "mountPath": OUTPUT_MOUNT})
