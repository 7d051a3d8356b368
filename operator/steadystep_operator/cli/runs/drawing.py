"""A picture of runs, step by step."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.runs.curves import Curves, thinned

_MAX_NAMED_PANELS = 100
_MAX_POINTS = 600
_MAX_LABELLED_RESIZES = 8
_COLOURS = ("#2f7ed8", "#e8590c", "#2b8a3e", "#9c36b5", "#c2255c", "#0b7285", "#795548", "#495057")


@dataclass(frozen=True)
class _Panel:
    quantity: str
    title: str
    from_zero: bool = True
    is_count: bool = False
    least_width: int = 1  # steps to a point


_PANELS = (
    _Panel("loss", "Loss", from_zero=False),
    _Panel("workers", "Workers", is_count=True),
    _Panel("learning_rate", "Learning rate"),
    _Panel("samples_per_second", "Samples a second", least_width=5),
)
_ADAPTIVE_PANELS = (_Panel("global_batch_size", "Global batch", is_count=True), _Panel("noise_scale", "Noise scale"))


def draw(runs: Mapping[str, Curves], path: Path) -> int:
    """Returns how many of the scripts' metrics there was no room for."""

    def has(quantity: str) -> bool:
        return any(not np.isnan(run.values[quantity]).all() for run in runs.values())

    titles = list(dict.fromkeys(title for run in runs.values() for title in run.named))
    panels = [*_PANELS, *(_ADAPTIVE_PANELS if has("global_batch_size") else ())]
    panels += [_Panel("grad_norm", "Gradient norm")] if has("grad_norm") else []
    panels += [_Panel(title, printable(title)[:60], from_zero=False) for title in titles[:_MAX_NAMED_PANELS]]
    rows = math.ceil(len(panels) / 2)
    # A folder's name is no formula, and may be in a script that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 10}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(10, 0.6 + 2.4 * rows), layout="constrained")
        grid = figure.subplots(rows, 2, sharex=True, squeeze=False)
        for axes, panel in zip(grid.flat, panels, strict=False):
            lines = [_draw_curve(axes, panel, run, number, len(runs)) for number, run in enumerate(runs.values())]
            _mark_resizes(axes, runs, labelled=panel.quantity == "loss")
            _finish(axes, panel)
        for axes in grid.flat[len(panels) - 2 : len(panels)]:
            axes.set_xlabel("Step")
            axes.tick_params(labelbottom=True)
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        names = [printable(name) for name in runs]
        figure.legend(lines, names, loc="outside upper center", ncols=min(4, len(runs)), frameon=False, fontsize=11)
        figure.savefig(path, dpi=130)
    return len(titles[_MAX_NAMED_PANELS:])


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _draw_curve(axes: Axes, panel: _Panel, run: Curves, number: int, runs: int) -> Line2D:
    """The first of several runs is broad and pale, so that one that matches it is seen to lie on it."""
    absent = np.full(len(run.steps), np.nan)
    steps, values = run.named.get(panel.quantity, (run.steps, run.values.get(panel.quantity, absent)))
    width = max(min(panel.least_width, len(steps) // 20), math.ceil(len(steps) / _MAX_POINTS))
    points, colour = thinned(steps, values, width), _colour(number)
    is_ground = runs > 1 and number == 0
    if width > 1:
        axes.fill_between(points.steps, points.low, points.high, color=colour, alpha=0.18, linewidth=1)
    (line,) = axes.plot(
        points.steps,
        points.middle,
        color=colour,
        linewidth=3.2 if is_ground else 1.2,
        alpha=0.6 if is_ground else 1,
        drawstyle="steps-pre" if panel.is_count else "default",
        marker="o" if np.count_nonzero(~np.isnan(points.middle)) == 1 else "",
    )
    return line


def _mark_resizes(axes: Axes, runs: Mapping[str, Curves], *, labelled: bool) -> None:
    resizes = [run.resizes() for run in runs.values()]
    total, place = sum(map(len, resizes)), axes.get_xaxis_transform()
    faintness = max(0.05, min(0.7, 15 / (total or 1)))
    for number, own in enumerate(resizes):
        colour = _colour(number)
        steps = [step for step, _, _ in own[:: math.ceil(len(own) / _MAX_POINTS) or 1]]
        axes.vlines(steps, 0, 1, transform=place, colors=colour, linestyles=":", linewidth=1.1, alpha=faintness)
        for step, before, after in own if labelled and total <= _MAX_LABELLED_RESIZES else ():
            text = f" {before}→{after}" + (" workers" if total <= 2 else "")
            axes.text(step, 0.97 - 0.09 * (number % 8), text, transform=place, color=colour, verticalalignment="top")


def _finish(axes: Axes, panel: _Panel) -> None:
    axes.set_title(panel.title, loc="left", fontweight="bold")
    axes.margins(x=0.01)
    if panel.from_zero:
        highest = axes.dataLim.ymax
        axes.set_ylim(0, 1.12 * highest if 0 < highest < math.inf else 1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=panel.is_count, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#e9ecef")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
