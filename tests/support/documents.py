"""TrainingJobs for tests, as plain documents."""

from typing import Any

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
# Under 1 kB, of which the last would be 10 GB.
NESTED_VARIABLES = [{"name": f"V{n}", "value": f"$(V{n - 1})" * 10 if n else "0123456789"} for n in range(10)]


def job_document(name: str = "lm", **spec: Any) -> dict[str, Any]:
    return {
        "apiVersion": "steadystep.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {"batch": {"globalSize": 100, "maxMicroSize": 16}, "duration": {"steps": 100}, **spec},
    }


def template(pod: dict[str, Any] | None = None, **trainer: Any) -> dict[str, Any]:
    container = {"name": "trainer", "image": "registry.example/lm:1", "command": ["python", "train.py"], **trainer}
    return {"spec": {"containers": [container], **(pod or {})}}


def apart(topology_key: str, job: str = "lm") -> dict[str, Any]:
    """The part of a pod's spec that keeps it away from this job's pods."""
    term = {"labelSelector": {"matchLabels": {"steadystep.dev/job": job}}, "topologyKey": topology_key}
    return {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
