"""The names and the metadata of what a job owns. Pure."""

import hashlib
import json

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import API_VERSION, JOB_LABEL, KIND
from steadystep_operator.api.trainingjob import TrainingJob

_NAME_PREFIX_LENGTH = 44  # with the rest, a name stays within a host name's 63 characters


def unique_name(job: TrainingJob) -> str:
    prefix = job.metadata.name[:_NAME_PREFIX_LENGTH].replace(".", "-").rstrip("-")
    return f"{prefix}-{hashlib.sha256(job.metadata.uid.encode()).hexdigest()[:8]}"


def owner_reference(job: TrainingJob) -> Json:
    metadata = job.metadata
    return {"apiVersion": API_VERSION, "kind": KIND, "name": metadata.name, "uid": metadata.uid, "controller": True}


def owned_metadata(job: TrainingJob, name: str) -> Json:
    labels, owners = {JOB_LABEL: job.metadata.name}, [owner_reference(job)]
    return {"name": name, "namespace": job.metadata.namespace, "labels": labels, "ownerReferences": owners}


def digest(value: object, length: int = 5) -> str:
    """For a name that must change with what it names."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]
