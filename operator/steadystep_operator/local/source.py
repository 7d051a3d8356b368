"""Finds the run that a local job starts from."""

from pathlib import Path

from steadystep.contract.output import list_checkpoints
from steadystep.contract.settings import SettingError


def source_folder(path: str, output: Path) -> Path:
    """On a cluster a relative path is within the claim, which here is the folder that the output is in."""
    places = list(dict.fromkeys(place.resolve() for place in (output.absolute().parent / path, Path(path))))
    found = [place for place in places if list_checkpoints(place)]
    if len(found) > 1:
        raise SettingError("spec.startFrom.path", f"both {found[0]} and {found[1]} hold a run; give an absolute path")
    if not found and not list_checkpoints(output):  # a branch that has a checkpoint no longer needs its source
        raise SettingError("spec.startFrom.path", f"there is no checkpoint in {' or '.join(map(str, places))}")
    return (found or places)[0]
