"""`steadystep retry`: takes a failed job on from its checkpoint."""

from typing import Annotated

import typer

from steadystep_operator.api.names import PLURAL
from steadystep_operator.api.reasons import Problem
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
    from steadystep_operator.cli.cluster.retrying import next_attempt, starting_point

    stored = cluster.job(name)
    if (phase := stored.status.phase or "Pending") != "Failed":
        hint = "; to train on, raise its spec.duration" if phase == "Succeeded" else ""
        raise UsageError(f"{name} has not failed: its phase is {phase}{hint}")
    if isinstance(stored.job, Problem):
        raise UsageError(f"{name} cannot be retried, only created again: {stored.job.message}")
    spec = stored.job.spec
    attempt = next_attempt(stored, spec)
    # The uid keeps it off a namesake.
    cluster.write("PATCH", f"{PLURAL}/{name}", {"metadata": {"uid": stored.ref.uid}, "spec": {"attempt": attempt}})
    print(f"Retrying {name}, as attempt {attempt}. {starting_point(spec, stored.status)}")
    if not spec.wanted_replicas:
        print("It is paused, and starts once spec.replicas is above 0 and spec.suspend is not set.")
