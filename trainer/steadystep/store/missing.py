"""Says why a place that was named as a run's folder has no checkpoint, and what may have been meant."""

import contextlib
import difflib

from steadystep.contract.output import CHECKPOINTS, MODEL
from steadystep.store.folders import checkpoint_step
from steadystep.store.locations import Location

_MOST_SHOWN = 5


def why_no_checkpoint(folder: Location) -> str:
    if folder.parent.name == CHECKPOINTS and (step := checkpoint_step(folder.name)) is not None:
        return f"{folder} is one checkpoint; name the run's folder, {folder.parent.parent}, and the step {step}"
    if not (inside := _names_in(folder)) and folder.name not in (beside := _names_in(folder.parent)):
        longer = sorted(name for name in beside if name.startswith(folder.name))
        alike = (longer or difflib.get_close_matches(folder.name, beside))[:_MOST_SHOWN]
        return f"{folder} does not exist" + (f"; did you mean {' or '.join(alike)}?" if alike else "")
    if folder.name == CHECKPOINTS:
        return f"{folder} is a part of a run; name the run's folder, {folder.parent}"
    hint = ". A fetched copy has them only if it was fetched with --checkpoints" if MODEL in inside else ""
    return f"{folder} holds no checkpoint{hint}"


def _names_in(folder: Location) -> list[str]:
    with contextlib.suppress(OSError):  # a job may be allowed to list its own folder only
        return [path.name for path in folder.iterdir()]
    return []
