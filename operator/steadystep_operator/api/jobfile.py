"""Reads the TrainingJob out of a file that could be given to `kubectl apply -f`."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from steadystep_operator.api.model import Json, OpenModel
from steadystep_operator.api.names import GROUP, KIND
from steadystep_operator.api.parsing import MAX_FILE_BYTES, ManifestError, parse_manifests
from steadystep_operator.api.template import text_problem
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.api.validation_errors import MAX_PROBLEMS, closest, describe

_MAX_COMPARED = 1000  # far more fields than a real template has


class JobFileError(Exception):
    """A file holds no usable TrainingJob. The message has one line for each problem."""

    def __init__(self, path: Path, *problems: str) -> None:
        source = "standard input" if str(path) == "-" else path
        super().__init__("\n".join(f"{source}: {problem}" for problem in problems))


def load_job(path: Path) -> TrainingJob:
    """`-` is standard input. Objects of other kinds are skipped."""
    return load_objects(path)[0]


def load_objects(path: Path) -> tuple[TrainingJob, list[Json]]:
    """The job, and the file's other objects."""
    try:
        objects = list(_objects(parse_manifests(_read(path))))
    except ManifestError as error:
        raise JobFileError(path, str(error)) from None
    document = _only_job(path, objects)
    try:
        job = TrainingJob.model_validate(document)
    except ValidationError as error:
        raise JobFileError(path, *describe(error)) from None
    if slips := list(islice(_template_slips(job), MAX_PROBLEMS)):
        raise JobFileError(path, *slips)
    if problem := text_problem(job.spec.template):
        raise JobFileError(path, problem)
    return job, [other for other in objects if other is not document]


def _read(path: Path) -> bytes:
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise JobFileError(path, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise JobFileError(path, f"is larger than {MAX_FILE_BYTES // 2**20} MiB, so it is not a job file")
    return data


def _objects(documents: list[Any]) -> Iterator[Json]:
    for document in documents:
        if not isinstance(document, dict):
            continue
        if str(document.get("kind")).endswith("List") and isinstance(document.get("items"), list):
            yield from _objects(document["items"])
        else:
            yield document


def _only_job(path: Path, objects: list[Json]) -> Json:
    # An object that is ours by either field is validated, so that a slip in the other one is named.
    jobs = [item for item in objects if item.get("kind") == KIND or str(item.get("apiVersion")).startswith(GROUP)]
    if len(jobs) > 1:
        names = ", ".join(str(_name(job)) for job in jobs)
        raise JobFileError(path, f"holds {len(jobs)} TrainingJobs ({names}); give a file with one")
    if not jobs:
        kinds = ", ".join(sorted({str(item["kind"]) for item in objects if "kind" in item}))
        raise JobFileError(path, f"holds no object with kind: {KIND}" + (f", only {kinds}" if kinds else ""))
    return jobs[0]


def _name(job: Json) -> object:
    metadata = job.get("metadata")
    return metadata.get("name", "unnamed") if isinstance(metadata, dict) else "unnamed"


def _template_slips(job: TrainingJob) -> Iterator[str]:
    """A template keeps unknown fields, so a misspelt `command` would otherwise run the bundled trainer."""
    if job.spec.template is None:
        return
    pod = job.spec.template.spec
    parts: dict[str, OpenModel] = {"spec.template.spec": pod}
    for index, container in enumerate(pod.containers):
        place = f"spec.template.spec.containers[{index}]"
        parts[place] = container
        parts |= {f"{place}.env[{number}]": variable for number, variable in enumerate(container.env)}
    unknown = ((place, part, name) for place, part in parts.items() for name in part.model_extra or {})
    for place, part, name in islice(unknown, _MAX_COMPARED):
        known = [field.alias or own for own, field in type(part).model_fields.items()]
        if meant := closest(name, known, cutoff=0.85):
            yield f"{place}.{name}: unknown field; did you mean {place}.{meant}?"
