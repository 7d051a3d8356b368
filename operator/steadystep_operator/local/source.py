"""Finds the run that a local job starts from."""

from pathlib import Path

from steadystep.contract.settings import SettingError
from steadystep.contract.uris import beside, is_uri
from steadystep.store import Location, list_checkpoints, locate
from steadystep.store.missing import why_no_checkpoint

_FIELD = "spec.startFrom.path"


def source_folder(path: str, output: Location) -> Location:
    """On a cluster a relative path is within the claim, which here is the folder that the output is in."""
    if is_uri(path) or Path(path).is_absolute():
        places = [locate(path, _FIELD)]
    else:
        near = (
            output.absolute().parent / path if isinstance(output, Path) else locate(beside(str(output), path), _FIELD)
        )
        places = [near, Path(path)]
    places = list(dict.fromkeys(place.resolve() for place in places))
    try:
        found = [place for place in places if list_checkpoints(place)]
    except OSError as error:
        raise SettingError(_FIELD, f"{places[0]} cannot be read: {error.strerror}") from None
    if len(found) > 1:
        raise SettingError(_FIELD, f"both {found[0]} and {found[1]} hold a run; give an absolute path")
    if not found and not list_checkpoints(output):  # a branch that has a checkpoint no longer needs its source
        raise SettingError(_FIELD, "\n".join(map(why_no_checkpoint, places)))
    return (found or places)[0]
