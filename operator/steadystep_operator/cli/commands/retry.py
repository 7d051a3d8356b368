"""`steadystep retry`: takes a failed job on from its checkpoint."""

from typing import Annotated

import typer

from steadystep_operator.api.names import PLURAL
from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.status import JobStatus
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.cluster.options import Context, Kubeconfig, Namespace, connect, job_name


def retry(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The TrainingJob's name.")],
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Take a failed job on from its checkpoint, with its present template."""
    name = job_name(job)
    cluster = connect(kubeconfig, context, namespace)
    stored = cluster.job(name)
    if (phase := stored.status.phase or "Pending") != "Failed":
        hint = "; to train on, raise its spec.duration" if phase == "Succeeded" else ""
        raise UsageError(f"{name} has not failed: its phase is {phase}{hint}")
    if isinstance(stored.job, Problem):
        raise UsageError(f"{name} cannot be retried, only created again: {stored.job.message}")
    spec = stored.job.spec
    # From the attempt that failed, so that asking twice is one retry. The uid keeps it off a namesake.
    attempt = max(spec.attempt or 1, stored.internal.attempt + 1)
    cluster.write("PATCH", f"{PLURAL}/{name}", {"metadata": {"uid": stored.ref.uid}, "spec": {"attempt": attempt}})
    print(f"Retrying {name}, as attempt {attempt}. {_starting_point(spec, stored.status)}")
    if not spec.wanted_replicas:
        print("It is paused, and starts once spec.replicas is above 0 and spec.suspend is not set.")


def _starting_point(spec: TrainingJobSpec, status: JobStatus) -> str:
    beginning = "spec.startFrom" if spec.start_from else "step 1"
    if not spec.checkpoint.outlives_pods:
        return f"It has no claim, so its checkpoints went with its pods: it starts from {beginning}."
    if spec.recreates:
        return "Under Recreate, its script finds its own checkpoint on the claim."
    if status.last_checkpoint is None:
        return f"It has reported no checkpoint: unless its output folder holds one, it starts from {beginning}."
    return f"It goes on from its newest checkpoint; the last one reported is of step {status.last_checkpoint}."
