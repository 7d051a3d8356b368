"""A job with its code: ConfigMaps that hold the archive, and a pod template that unpacks them. Pure."""

import base64
import copy
import hashlib
import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import API_VERSION, CODE_ANNOTATION, CODE_CONTAINER, JOB_LABEL, KIND
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.template import TRAINER, Container, PodTemplate
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.submission import unpack
from steadystep_operator.cli.submission.archive import Archive

PYTHON = re.compile(r"(.*/)?python[\d.]*")

_FOLDER = PurePosixPath("/steadystep/job")
_PARTS = PurePosixPath("/steadystep/archive")
_ARCHIVE = "steadystep-archive"
_SCRIPT = "unpack.py"
_PART_BYTES = 180 * 2**10  # `kubectl apply` copies an object, in base64, into an annotation of at most 256 KiB
_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True)
class Manifests:
    job: Json
    claims: tuple[Json, ...]
    code: tuple[Json, ...] = ()

    @property
    def name(self) -> str:
        return str(self.job["metadata"]["name"])

    @property
    def spec(self) -> TrainingJobSpec:
        return TrainingJobSpec.model_validate(self.job["spec"])


def code_of(spec: TrainingJobSpec) -> str | None:
    """The short form of the digest, as it is shown."""
    return (spec.template or PodTemplate()).metadata.annotations.get(CODE_ANNOTATION, "")[:12] or None


def config_maps_of(spec: TrainingJobSpec) -> list[str]:
    """The names of those that hold its code."""
    volumes = (spec.template or PodTemplate()).spec.model_dump().get("volumes") or ()
    sources = [one for volume in volumes if volume["name"] == _ARCHIVE for one in volume["projected"]["sources"]]
    return [source["configMap"]["name"] for source in sources]


def plain(job: TrainingJob, claims: Iterable[Json], namespace: str | None) -> Manifests:
    """Without what a cluster has added, in case the file came from one."""
    given = job.metadata.model_dump(exclude_none=True)
    place = {"namespace": namespace} if namespace else {}
    metadata: Json = {"name": job.metadata.name, **place}
    for field in ("labels", "annotations"):
        if not isinstance(values := given.get(field, {}), dict):
            raise UsageError(f"metadata.{field}: should be a mapping")
        if kept := {key: value for key, value in values.items() if key != _APPLIED}:
            metadata[field] = kept
    spec = job.spec.model_dump(exclude_unset=True)
    placed = tuple(claim | {"metadata": place | claim["metadata"]} for claim in claims)
    return Manifests({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}, placed)


def with_code(given: Manifests, archive: Archive, *, installs: bool) -> Manifests:
    job, container = copy.deepcopy(given.job), given.spec.trainer_container()
    if code_of(given.spec):
        raise UsageError("--workdir: this job has its code already; give the job file that it was made from")
    if container.working_dir:
        raise UsageError(
            f"spec.template.spec.containers[{container.name}].workingDir: remove it, since with --workdir the command "
            "starts in the folder that is shipped"
        )
    config_maps = _config_maps(job["metadata"], archive)
    template = job["spec"].setdefault("template", {})
    template.setdefault("metadata", {}).setdefault("annotations", {})[CODE_ANNOTATION] = archive.digest
    pod = template.setdefault("spec", {})
    pod["containers"] = pod.get("containers") or [{}]
    trainer = pod["containers"][PodTemplate.model_validate(template).spec.trainer_index]
    trainer.setdefault("name", TRAINER)

    sources = [{"configMap": {"name": one["metadata"]["name"]}} for one in config_maps]
    _append(pod, "volumes", {"name": _ARCHIVE, "projected": {"sources": sources}})
    _append(pod, "volumes", {"name": "steadystep-job", "emptyDir": {}})
    _append(trainer, "volumeMounts", {"name": "steadystep-job", "mountPath": str(_FOLDER)})
    # Last, so that the template's own, such as a proxy, are up by then.
    _append(pod, "initContainers", _unpacker(container, trainer, archive.digest))
    trainer["workingDir"] = str(_FOLDER / unpack.CODE)
    if installs:
        # The unpacker keeps the template's PYTHONPATH, and passes it on.
        others = [one for one in trainer.get("env", ()) if one["name"] != "PYTHONPATH"]
        trainer["env"] = [{"name": "PYTHONPATH", "value": str(_FOLDER / unpack.STARTUP)}, *others]
    return Manifests(job, given.claims, config_maps)


def _config_maps(owner: Json, archive: Archive) -> tuple[Json, ...]:
    script = inspect.getsource(unpack)
    address = hashlib.sha256(script.encode() + archive.packed).hexdigest()[:12]
    config_maps = []
    for number, start in enumerate(range(0, len(archive.packed), _PART_BYTES)):
        metadata = {"name": f"{owner['name']}-code-{address}-{number}", "labels": {JOB_LABEL: owner["name"]}}
        part = base64.b64encode(archive.packed[start : start + _PART_BYTES]).decode()
        config_maps.append(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": metadata | ({"namespace": owner["namespace"]} if "namespace" in owner else {}),
                "immutable": True,
                **({} if number else {"data": {_SCRIPT: script}}),
                "binaryData": {f"{unpack.PART}{number:03}": part},
            }
        )
    return tuple(config_maps)


def _unpacker(container: Container, trainer: Json, digest: str) -> Json:
    """It has the trainer's variables and volumes, for pip. The operator gives it the trainer's image, user and size."""
    python = next(filter(PYTHON.fullmatch, container.command[:1]), "python3")
    unpacker: Json = {
        "name": CODE_CONTAINER,
        "command": [python, str(_PARTS / _SCRIPT), digest, str(_FOLDER), "/dev/termination-log"],
        **copy.deepcopy({key: trainer[key] for key in ("env", "envFrom", "volumeMounts") if key in trainer}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    _append(unpacker, "volumeMounts", {"name": _ARCHIVE, "mountPath": str(_PARTS), "readOnly": True})
    return unpacker


def _append(parent: Json, field: str, item: Json) -> None:
    if not isinstance(parent.setdefault(field, []), list):
        raise UsageError(f"spec.template.spec: {field} should be a list")
    parent[field].append(item)
