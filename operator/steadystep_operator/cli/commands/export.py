"""`steadystep export`: a checkpoint's weights as safetensors."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from steadystep.contract.output import (
    CHECKPOINTS,
    COMPLETED,
    FROZEN_NAME,
    LOGS,
    MANIFEST,
    MODEL,
    ORDER,
    RUN,
    Completion,
    Manifest,
)
from steadystep.contract.steplog import EVALUATIONS, STEP_LOG
from steadystep.store import Location, list_checkpoints, locate
from steadystep.store.missing import why_no_checkpoint
from steadystep_operator.cli.base.arguments import check_local, reading
from steadystep_operator.cli.base.errors import UsageError, require_extra
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.runs.stored import read_stored

_OF_A_RUN = (MODEL, RUN, COMPLETED, ORDER, STEP_LOG, EVALUATIONS, CHECKPOINTS, LOGS)  # and whatever is hidden


def export(
    place: Annotated[str, typer.Argument(metavar="DIR", help="A run's output folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as model.safetensors.")],
    step: Annotated[int | None, typer.Option(metavar="K", help="That of a checkpoint. By default the newest.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The checkpoint that the script's keep_best has kept.")] = False,
) -> None:
    """Write a checkpoint's weights as safetensors."""
    if best and step is not None:
        raise UsageError("--best: names a step, and so does --step; give one of them")
    _check_output(output)
    with reading(folder := locate(place)):
        checkpoints = list_checkpoints(folder)
        step = _best_step(folder, checkpoints) if best else step
        if (end := read_stored(folder / COMPLETED, Completion)) and (folder / MODEL).exists():
            checkpoints.setdefault(end.step, folder / MODEL)  # a fetch leaves the last checkpoint out
    if not checkpoints:
        raise UsageError(f"DIR: {why_no_checkpoint(folder)}")
    step = max(checkpoints) if step is None else step
    if step not in checkpoints:
        steps = ", ".join(map(str, sorted(checkpoints)[-20:]))
        raise UsageError(f"{'--best' if best else '--step'}: {folder} has no checkpoint of step {step}, but of {steps}")
    require_extra("trainer", "safetensors")
    # In a process of its own, since this package never imports torch.
    command = [sys.executable, "-P", "-m", "steadystep.workloads.export", *map(str, (checkpoints[step], output, step))]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        raise UsageError(done.stderr.strip().rpartition("\n")[2] or f"the export ended with code {done.returncode}")
    print(printable(f"Wrote the weights after step {step} to {output}"))


def _best_step(folder: Location, checkpoints: dict[int, Location]) -> int:
    newest = read_stored(checkpoints[max(checkpoints)] / MANIFEST, Manifest) if checkpoints else None
    if not (newest and newest.best):
        raise UsageError(f"--best: {folder} has no best checkpoint. The script must pass keep_best, and evaluate")
    print(printable(f"The best {newest.best.metric} is {newest.best.value:.6g}, after step {newest.best.step}"))
    return newest.best.step


def _check_output(output: Path) -> None:
    check_local("--output", output)
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise UsageError(f"--output: {output} must name a file, in a folder that exists")
    file = output.parent.resolve() / output.name
    for part in (file, *file.parents[:2]):
        is_reserved = part.name.lower() in _OF_A_RUN or part.name.startswith(".") or FROZEN_NAME.fullmatch(part.name)
        if is_reserved and any((part.parent / name).exists() for name in (RUN, STEP_LOG)):
            raise UsageError(f"--output: {output} belongs to the run in {part.parent}; name another file")
    if output.suffix.lower() in (".pt", ".pth"):
        raise UsageError(f"--output: {output} is named as a file of torch.save would be; end it in .safetensors")
