"""A picture of who held the GPUs."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from steadystep_operator.simulation.replay import Outcome


def draw(outcome: Outcome, path: Path) -> None:
    """A band for each job, in the colour of its application."""
    names = sorted({job.application for job in outcome.jobs})
    times = np.unique([time for job in outcome.jobs for time, _ in job.gpus])
    hours, below = times / 3600, np.zeros(len(times))
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    axes, bands = figure.subplots(), {}
    thickness = min(1, 20 / len(outcome.jobs))
    # The longest jobs lie lowest, where the coming and going of others does not shake them.
    for job in sorted(outcome.jobs, key=lambda job: job.started_at - job.finished_at):
        changes, sizes = zip(*job.gpus, strict=True)
        span = slice(np.searchsorted(times, changes[0]), np.searchsorted(times, changes[-1]) + 1)
        above = below[span] + np.array(sizes)[np.searchsorted(changes, times[span], side="right") - 1]
        colour = f"C{names.index(job.application)}"
        bands[job.application] = axes.fill_between(
            hours[span], below[span], above, step="post", facecolor=colour, edgecolor="white", linewidth=thickness
        )
        below[span] = above
    title = f"Simulated, {outcome.policy} policy: mean completion {outcome.mean_completion_seconds:,.0f} s"
    axes.set(title=title, xlabel="Hours", ylabel="GPUs held", ylim=(0, outcome.gpus))
    axes.margins(x=0)
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True))
    labels = [name.replace("$", r"\$") for name in names]
    figure.legend([bands[name] for name in names], labels, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)
