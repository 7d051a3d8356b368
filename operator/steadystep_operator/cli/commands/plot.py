"""`steadystep plot`: the course of one run or several."""

import os
from pathlib import Path
from typing import Annotated

import typer

from steadystep.store import Location, locate
from steadystep_operator.cli.base.arguments import check_local, check_picture, writing
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.cli.base.terminal import printable

_DEFAULT_PICTURE = Path("plot.png")


def plot(
    folders: Annotated[list[str], typer.Argument(metavar="DIR", help="The runs' output folders.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=f"A PNG, SVG or PDF. By default, {_DEFAULT_PICTURE}."),
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="LOGDIR", help="Write TensorBoard's files there, and a picture only with -o.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="With --tensorboard: go on until the runs have finished.")
    ] = False,
) -> None:
    """Draw loss, learning rate, workers, throughput, resizes and the script's metrics."""
    if follow and not tensorboard:
        raise UsageError("--follow: needs --tensorboard, as a picture is drawn only once")
    picture = output or (None if tensorboard else _DEFAULT_PICTURE)
    if picture:
        check_picture("--output", picture)
        require_extra("plot")
    runs = _named([locate(folder) for folder in folders])
    if tensorboard:
        check_local("--tensorboard", tensorboard)
        require_extra("tensorboard")
        from steadystep_operator.cli.runs.tensorboard_export import export

        with writing("--tensorboard", tensorboard):
            export({name.replace("://", "/"): run for name, run in runs.items()}, tensorboard, follow=follow)
        print(printable(f"Wrote {tensorboard}. To see it: tensorboard --logdir {tensorboard}"))
    if picture:
        from steadystep_operator.cli.runs.curves import read_curves
        from steadystep_operator.cli.runs.drawing import draw

        curves = {name: read_curves(folder) for name, folder in runs.items()}
        with writing("--output", picture):
            left_out = draw(curves, picture)
        rest = f", without the last {left_out} metrics; --tensorboard has them all" if left_out else ""
        print(printable(f"Drew {picture}{rest}"))


def _named(folders: list[Location]) -> dict[str, Location]:
    """Each by as much of its path as tells it from the others. One in a bucket has its URI, unless all are in that."""
    is_mixed = len({None if isinstance(folder, Path) else folder.bucket for folder in folders}) > 1
    paths = {
        folder: Path("/", os.path.normpath(str(folder.absolute()).replace("://", "/")))
        for folder in folders
        if isinstance(folder, Path) or not is_mixed
    }
    root = os.path.commonpath([path.parent for path in paths.values()] or [Path("/")])
    return {str(paths[folder].relative_to(root) if folder in paths else folder): folder for folder in folders}
