"""TrainingJobs for tests, as plain documents."""

from typing import Any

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
