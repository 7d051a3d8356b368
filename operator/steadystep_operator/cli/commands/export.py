"""`steadystep export`: a checkpoint's weights as safetensors."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from steadystep.contract.output import COMPLETED, MODEL, Completion
from steadystep.store import list_checkpoints, locate
from steadystep_operator.cli.base.arguments import reading
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.runs.stored import read_stored


def export(
    place: Annotated[str, typer.Argument(metavar="DIR", help="A run's output folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as model.safetensors.")],
    step: Annotated[int | None, typer.Option(metavar="K", help="That of a checkpoint. By default the newest.")] = None,
) -> None:
    """Write a checkpoint's weights as safetensors."""
    with reading(folder := locate(place)):
        checkpoints = list_checkpoints(folder)
        if (end := read_stored(folder / COMPLETED, Completion)) and (folder / MODEL).exists():
            checkpoints.setdefault(end.step, folder / MODEL)  # a fetch leaves the last checkpoint out
    if not checkpoints:
        raise UsageError(f"{folder}: holds no checkpoint")
    step = max(checkpoints) if step is None else step
    if step not in checkpoints:
        steps = ", ".join(map(str, sorted(checkpoints)[-20:]))
        raise UsageError(f"--step: {folder} has no checkpoint of step {step}, but of {steps}")
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise UsageError(f"--output: {output} must name a file, in a folder that exists")
    require_extra("trainer", "safetensors")
    # In a process of its own, since this package never imports torch.
    command = [sys.executable, "-P", "-m", "steadystep.workloads.export", *map(str, (checkpoints[step], output, step))]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        raise UsageError(done.stderr.strip().rpartition("\n")[2] or f"the export ended with code {done.returncode}")
    print(printable(f"Wrote the weights after step {step} to {output}"))
