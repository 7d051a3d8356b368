"""What a retry of a failed job is, and where it goes on from. Pure."""

from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.objects.jobs import StoredJob


def next_attempt(stored: StoredJob, spec: TrainingJobSpec) -> int:
    """From the attempt that failed, so that asking twice is one retry."""
    return max(spec.attempt or 1, stored.internal.attempt + 1)


def starting_point(spec: TrainingJobSpec, status: JobStatus) -> str:
    beginning = "spec.startFrom" if spec.start_from else "step 1"
    if not spec.checkpoint.outlives_pods:
        return f"It has no claim, so its checkpoints went with its pods: it starts from {beginning}."
    if spec.recreates:
        return "Under Recreate, its script finds its own checkpoint on the claim."
    if status.last_checkpoint is None:
        return f"It has reported no checkpoint: unless its output folder holds one, it starts from {beginning}."
    return f"It goes on from its newest checkpoint; the last one reported is of step {status.last_checkpoint}."
