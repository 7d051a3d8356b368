"""`steadystep plan`: what a job does at a given size."""

import json
import sys
from collections.abc import Iterator
from datetime import timedelta
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
import yaml
from pydantic import ValidationError

from steadystep.contract.goodput.steptime import Placement
from steadystep.contract.model import JsonModel
from steadystep.contract.schedule import known_warmup_steps
from steadystep.contract.settings import Experiment, Sharding, Verification
from steadystep.contract.timeline import Timeline, known_total_steps
from steadystep_operator.allocation.goodput.speeds import speed
from steadystep_operator.api.jobfile import load_job
from steadystep_operator.api.rules import check_replicas
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.frameworks import Framework, settings_for
from steadystep_operator.cli.memory_plan import SizeMemory, describe_memory, plan_memory
from steadystep_operator.plurals import count


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class RankPlan(JsonModel):
    rank: int
    replica: int
    samples: int
    micro_batches: tuple[int, ...]


class SizeForecast(JsonModel):
    replicas: int
    seconds_left_on_one_node: int
    seconds_left_across_nodes: int


class JobPlan(JsonModel):
    replicas: int
    world_size: int
    global_batch_size: int
    total_steps: int | None
    warmup_steps: int | None
    accumulation_steps: int
    verification: Verification | None
    step_timeout_seconds: int | None
    ranks: list[RankPlan]
    env: dict[str, str]
    forecasts: list[SizeForecast] | None = None
    sharding: Sharding | None = None
    memory: list[SizeMemory] | None = None


def plan(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A TrainingJob in YAML or JSON; - is standard input.")
    ] = None,
    replicas: Annotated[int | None, typer.Option(help="The size to plan for. By default the job's own.")] = None,
    output: Annotated[Format, typer.Option("--output", "-o", help="How to print the plan.")] = Format.TEXT,
    framework: Annotated[
        Framework | None, typer.Option("--for", help="Print the settings that this framework needs for the plan.")
    ] = None,
    parameters: Annotated[
        float | None, typer.Option(help="Show each worker's memory for a model of so many, such as 7e9. Needs no FILE.")
    ] = None,
) -> None:
    """Check a job file, and show what the job does at a size."""
    if framework and parameters is not None:
        raise UsageError("--parameters: does not go with --for, whose output is for the framework alone")
    if file is None:
        if parameters is None:
            raise UsageError("FILE: give a job file, or --parameters")
        if replicas is not None:
            raise UsageError("--replicas: needs a job file, which says how many workers a replica has")
        memory = plan_memory(parameters)
        as_json = output is Format.JSON
        print(
            json.dumps({"memory": [one.model_dump() for one in memory]}, indent=2)
            if as_json
            else "\n".join(describe_memory(memory))
        )
        return
    job = load_job(file)
    if replicas is None:
        replicas = job.spec.replicas or job.spec.min_replicas
    check_replicas(job.spec, replicas)
    if replicas == 0:
        raise UsageError("--replicas: a job is paused at 0 replicas, so there is nothing to plan")
    if framework:
        settings = settings_for(framework, job.spec, replicas)
        as_json = output is Format.JSON or framework is Framework.DEEPSPEED
        print(json.dumps(settings, indent=2) if as_json else yaml.safe_dump(settings, sort_keys=False).rstrip())
        return
    if problem := job.spec.command_problem():
        print(f"warning: {printable(problem)}", file=sys.stderr)
    if job.spec.sharding in ("Optimizer", "Full") and not (job.spec.checkpoint.claim_name or job.spec.checkpoint.uri):
        cost = "is refused" if job.spec.sharding == "Full" else "saves no checkpoint"
        print(f"warning: on a cluster, this sharded job {cost} without checkpoint.claimName or uri", file=sys.stderr)

    figures = plan_job(job, replicas, parameters)
    if output is Format.JSON:
        absent = {name for name in ("forecasts", "memory", "sharding") if not getattr(figures, name)}
        print(json.dumps(figures.model_dump(exclude=absent), indent=2))
    else:
        print("\n".join(_describe(job, figures)))


def plan_job(job: TrainingJob, replicas: int, parameters: float | None = None) -> JobPlan:
    experiment, workers = job.spec.experiment(), job.spec.workers_per_replica
    batch = job.spec.step_plan(replicas)
    total = known_total_steps(experiment)
    return JobPlan(
        replicas=replicas,
        world_size=replicas * workers,
        global_batch_size=experiment.global_batch_size,
        total_steps=total,
        warmup_steps=known_warmup_steps(experiment.learning_rate, total),
        accumulation_steps=batch.accumulation_steps,
        verification=job.spec.verification,
        step_timeout_seconds=job.spec.step_timeout_seconds,
        ranks=[
            RankPlan(rank=rank, replica=rank // workers, samples=sum(sizes), micro_batches=sizes)
            for rank, sizes in enumerate(batch.ranks)
        ],
        env=job.spec.plan_env(replicas, node_rank=0),
        forecasts=_forecasts(job, replicas),
        sharding=job.spec.sharding,
        memory=None
        if parameters is None
        else plan_memory(parameters, job.spec.min_replicas * workers, replicas * workers),
    )


def _forecasts(job: TrainingJob, replicas: int) -> list[SizeForecast] | None:
    """For a job that was read from a cluster with its status: at the size that it has, and at the planned one."""
    try:
        status = JobStatus.read(job.status)
    except ValidationError:
        return None
    if (model := status.step_time) is None or (work := status.work_left) is None:
        return None

    def seconds(size: int, nodes: int) -> int:
        placement = Placement(size * job.spec.workers_per_replica, nodes)
        return round(work / speed(model, placement, job.spec.batch_limits(), status.noise_scale or 0))

    return [
        SizeForecast(
            replicas=size, seconds_left_on_one_node=seconds(size, 1), seconds_left_across_nodes=seconds(size, size)
        )
        for size in dict.fromkeys([status.replicas or replicas, replicas])
    ]


def _describe(job: TrainingJob, figures: JobPlan) -> Iterator[str]:
    experiment, gpus = job.spec.experiment(), job.spec.gpus_per_replica
    devices = count(gpus, "GPU") if gpus else "1 CPU process"
    yield f"Job            {job.metadata.name}"
    yield f"Size           {count(figures.replicas, 'replica')} of {devices}: {count(figures.world_size, 'worker')}"
    yield f"Global batch   {count(figures.global_batch_size, 'sample')} in each step"
    if adaptive := job.spec.batch.adaptive:
        yield f"{'':<15}at first, then up to {adaptive.max_global_size}: the figures below are for the start"
    yield f"Accumulation   {figures.accumulation_steps}"
    yield f"Length         {_length(experiment)}"
    yield f"Learning rate  {_schedule(experiment, figures.warmup_steps)}"
    yield f"Verification   {figures.verification or 'Enforce, unless the script sets it'}"
    if figures.sharding:
        yield f"Sharding       {figures.sharding}"
    timeout = figures.step_timeout_seconds
    yield f"Step timeout   {f'{timeout} s' if timeout else 'follows the times of the steps'}"
    yield ""
    yield f"{'Ranks':<15}{'Samples each':<15}Micro-batches"
    for sizes, alike in groupby(figures.ranks, key=lambda rank: rank.micro_batches):
        first, *others = (rank.rank for rank in alike)
        ranks = f"{first}-{others[-1]}" if others else str(first)
        runs = ", ".join(f"{len(list(equal))} of {size}" for size, equal in groupby(sizes))
        yield f"{ranks:<15}{sum(sizes):<15}{runs or 'none: idle'}"
    yield ""
    if figures.forecasts:
        yield f"{'Time left at':<15}{'On one node':<15}Across nodes"
        for one in figures.forecasts:
            near, far = (
                timedelta(seconds=min(left, 10**13))
                for left in (one.seconds_left_on_one_node, one.seconds_left_across_nodes)
            )
            yield f"{count(one.replicas, 'replica'):<15}{near!s:<14} {far}"
        yield ""
    if figures.memory:
        yield from (*describe_memory(figures.memory), "")
    yield "Environment of the first pod"
    yield from (f"  {name}={value}" for name, value in figures.env.items())


def _length(experiment: Experiment) -> str:
    if experiment.samples is None:
        if experiment.epochs:
            return f"{count(experiment.epochs, 'epoch')}; set spec.data.samples to see that in steps"
        return count(experiment.steps or 0, "step")
    timeline = Timeline(experiment, experiment.samples)
    text = f"{count(timeline.total_steps, 'step')}, {timeline.steps_per_epoch} to an epoch"
    last = timeline.span(timeline.steps_per_epoch).size
    if last < experiment.global_batch_size:
        text += f"; an epoch ends with a step of {count(last, 'sample')}"
    return text


def _schedule(experiment: Experiment, warmup_steps: int | None) -> str:
    rate = experiment.learning_rate
    if rate is None:
        return "set by the script"
    text = f"{rate.schedule} at {rate.peak:g}"
    if rate.schedule != "Constant":
        text = f"{rate.schedule} from {rate.peak:g} to {rate.final:g}"
    if rate.decay_steps:
        text += f" over the last {count(rate.decay_steps, 'step')}"
    if warmup_steps is None:
        return f"{text}, after a warm-up of {rate.warmup_fraction:g} of the run"
    return f"{text}, after a warm-up of {count(warmup_steps, 'step')}" if warmup_steps else text
