"""`steadystep run`: a job on this machine, with no cluster."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from steadystep.contract import env
from steadystep.contract.timeouts import Timeouts
from steadystep.store import Location, locate
from steadystep_operator.api.jobfile import load_job
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.cli.base.arguments import read_timeouts, reading
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.runs.display import drop_unwritable_output, open_display
from steadystep_operator.local.folder import reserved
from steadystep_operator.local.gpus import visible_gpus
from steadystep_operator.local.job import LocalJob, RunResult
from steadystep_operator.local.launching import Launcher
from steadystep_operator.local.recreate import run_together
from steadystep_operator.local.replica_env import ReplicaEnv
from steadystep_operator.local.resizes import parse_resizes

_MAX_WORKERS = 64


def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A TrainingJob in YAML or JSON; - is standard input.")],
    folder: Annotated[
        str,
        typer.Option("--output", metavar="DIR", help="A folder, or a URI such as s3://runs/a. The same one resumes."),
    ],
    resize: Annotated[
        list[str] | None,
        typer.Option(metavar="STEP:REPLICAS,...", help="Change size right after these steps. 0 replicas pauses."),
    ] = None,
) -> None:
    """Run a job's command here, in the current folder, with no cluster."""
    spec, output = load_job(file).spec, locate(folder, "--output")
    if spec.recreates and not isinstance(output, Path):
        raise UsageError("--output: under Recreate the script saves its own checkpoints, so it needs a local folder")
    if problem := spec.command_problem():
        raise UsageError(problem)
    if not spec.trainer_container().command:
        raise UsageError("spec.template.spec.containers: a command is required, as the image is not used here")
    if spec.recreates and resize:
        raise UsageError("--resize: under Recreate a job does not tell its steps; run again with other spec.replicas")
    if not spec.replicas:
        raise UsageError("spec.replicas: is 0, so there is nothing to run")
    resizes = parse_resizes(",".join(resize or []), spec)
    most_replicas = max([spec.replicas, *(planned.replicas for planned in resizes)])
    gpus = _choose_gpus(spec, most_replicas)
    if spec.recreates:
        spec.step_plan(spec.replicas)
    else:
        require_extra("trainer")

    timeouts = read_timeouts(Timeouts)  # the agents inherit the variable
    with reading(output):
        variables = ReplicaEnv(spec, output, most_replicas)
    drop_unwritable_output()
    with reserved(output, spec.experiment()), open_display(live=not spec.recreates) as display:
        where = "GPUs" if gpus else "CPU processes" + (", as no GPU was found" if spec.gpus_per_replica else "")
        display.say(f"Training on {where}. Output: {output}")
        if from_cluster := [variable.name for variable in spec.trainer_container().env if variable.value_from]:
            display.say(f"Taking {', '.join(from_cluster)} from this shell: valueFrom needs a cluster.")
        if spec.recreates:
            raise typer.Exit(asyncio.run(run_together(spec, variables, gpus, display.say)))
        launcher = Launcher(spec, variables, gpus, display.show_worker_line)
        result = asyncio.run(LocalJob(spec, resizes, launcher, display, timeouts).run())
    if result.phase == "Succeeded" and (late := [one.after_step for one in resizes if one.after_step > result.step]):
        steps = ", ".join(map(str, late))
        print(
            f"warning: --resize: the run ended at step {result.step}, so none was made after {steps}", file=sys.stderr
        )
    _conclude(result, output)


def _choose_gpus(spec: TrainingJobSpec, replicas: int) -> list[str]:
    workers = replicas * spec.workers_per_replica
    if workers > _MAX_WORKERS:
        raise UsageError(f"spec.replicas, --resize: {workers} workers are more than a local run's {_MAX_WORKERS}")
    gpus = visible_gpus() if spec.gpus_per_replica else []
    if 0 < len(gpus) < workers and not env.shares_gpus(os.environ):
        raise UsageError(
            f"spec.replicas, --resize: {replicas} replicas need {workers} GPUs, and this machine has {len(gpus)}. "
            "Ask for fewer, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    return gpus


def _conclude(result: RunResult, output: Location) -> None:
    if result.phase == "Succeeded":
        skipped = f", {result.non_finite_steps} of them skipped as not finite" if result.non_finite_steps else ""
        print(printable(f"Succeeded after {result.step} steps{skipped}. The model is {output / 'model.pt'}"))
        return
    saved = "no new checkpoint" if result.checkpoint is None else f"a checkpoint of step {result.checkpoint}"
    if result.phase == "Suspended":
        print(f"Suspended, with {saved}. Run again with the same --output to resume.")
        raise typer.Exit(128 + result.stopped_by if result.stopped_by else 0)
    failure = result.failure
    print(printable(f"Failed: {failure.message if failure else ''}"), file=sys.stderr)
    raise typer.Exit(2 if failure and failure.permanent else 1)
