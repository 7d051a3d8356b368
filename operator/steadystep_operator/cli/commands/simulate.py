"""`steadystep simulate`: how long a workload's jobs would take on a cluster."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from steadystep_operator.cli.base.arguments import check_picture, writing
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.commands.plan import Format
from steadystep_operator.simulation.scenario import PolicyName, Scenario
from steadystep_operator.simulation.tables import TableError

if TYPE_CHECKING:
    from steadystep_operator.simulation.replay import Outcome

_DEFAULTS = Scenario()


def _seconds(text: str) -> typer.models.OptionInfo:
    def check(value: float) -> float:
        if math.isnan(value):
            raise typer.BadParameter("it is not a number")
        return value

    option: typer.models.OptionInfo = typer.Option(min=0, max=86_400, metavar="SECONDS", callback=check, help=text)
    return option


def simulate(
    workload: Annotated[Path, typer.Argument(metavar="WORKLOAD.csv", help="The jobs, and when each is submitted.")],
    profiles: Annotated[Path, typer.Option(metavar="DIR", help="Has a folder of measurements for each application.")],
    nodes: Annotated[int, typer.Option(min=1, max=10_000, help="The size of the cluster.")] = _DEFAULTS.nodes,
    gpus_per_node: Annotated[int, typer.Option(min=1, max=64, help="The size of a node.")] = _DEFAULTS.gpus_per_node,
    interval: Annotated[
        float, _seconds("Between allocations. 0 allocates whenever something happens.")
    ] = _DEFAULTS.interval,
    resize_cost: Annotated[
        float, _seconds("For which a job stops at every start and change of placement.")
    ] = _DEFAULTS.resize_seconds,
    start_time: Annotated[
        float, _seconds("That a new worker takes to start, before a shorter resize or during a longer one.")
    ] = _DEFAULTS.start_seconds,
    fixed_batch: Annotated[bool, typer.Option("--fixed-batch", help="Keep each job at its batch_size.")] = False,
    policy: Annotated[PolicyName, typer.Option(case_sensitive=False, help="Who gets the GPUs.")] = _DEFAULTS.policy,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the GPUs over time, as PNG, SVG or PDF.")
    ] = None,
    output: Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")] = Format.TEXT,
) -> None:
    """Replay a workload through the operator's allocator, for capacity planning."""
    if 0 < interval < 1:
        raise UsageError(f"--interval: {interval:g} is less than a second; 0 allocates whenever something happens")
    if plot:
        check_picture("--plot", plot)
    require_extra("plot" if plot else "simulate")
    from steadystep_operator.simulation.replay import replay
    from steadystep_operator.simulation.workload import read_workload

    scenario = Scenario(nodes, gpus_per_node, interval, resize_cost, start_time, fixed_batch, policy)
    try:
        jobs = read_workload(workload, profiles, scenario.gpus if policy is PolicyName.TIRESIAS else None)
    except TableError as mistake:
        raise UsageError(str(mistake)) from None
    outcome = replay(jobs, scenario)
    print(json.dumps(outcome.model_dump()) if output is Format.JSON else printable("\n".join(_describe(outcome))))
    if plot:
        from steadystep_operator.simulation.drawing import draw

        with writing("--plot", plot):
            draw(outcome, plot)


def _describe(outcome: "Outcome") -> Iterator[str]:
    yield f"Simulated {len(outcome.jobs)} job(s) on {outcome.gpus} GPU(s), under the {outcome.policy} policy."
    yield (
        f"Completion time: mean {outcome.mean_completion_seconds:,.0f} s, "
        f"99th percentile {outcome.p99_completion_seconds:,.0f} s."
    )
    held = outcome.gpu_seconds / (outcome.gpus * (outcome.makespan_seconds or 1))
    yield f"All done in {outcome.makespan_seconds:,.0f} s, with {held:.0%} of the GPUs held on average.\n"
    names = sorted({job.application for job in outcome.jobs})
    width = max(map(len, [*names, "application"]))
    yield f"{'application':<{width}}  jobs  mean wait (s)  mean completion (s)  GPU-hours  resizes"
    for name in names:
        jobs = [job for job in outcome.jobs if job.application == name]
        yield (
            f"{name:<{width}}  {len(jobs):>4}  {fmean(job.started_at - job.submitted_at for job in jobs):>13,.0f}"
            f"  {fmean(job.completion_seconds for job in jobs):>19,.0f}"
            f"  {sum(job.gpu_seconds for job in jobs) / 3600:>9,.1f}  {sum(job.resizes for job in jobs):>7}"
        )
