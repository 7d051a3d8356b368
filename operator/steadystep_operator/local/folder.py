"""The output folder of a local run."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from steadystep.contract.model import JsonModel
from steadystep.contract.output import COMPLETED, RUN, Completion, RunInfo, check_resumable
from steadystep.contract.settings import Experiment, SettingError
from steadystep.store import Location, ObjectPath, list_checkpoints, open_step_log
from steadystep.store.index import check_conditional_writes

FETCHED = ".fetched.json"

_FLAG = "--output"


class Fetched(JsonModel):
    """.fetched.json: what `steadystep fetch` has put into a folder, and so may replace."""

    version: Literal[1] = 1
    source: str
    sha256: dict[str, str]  # by the file's name


@contextlib.contextmanager
def reserved(folder: Location, experiment: Experiment) -> Iterator[None]:
    """Hold the folder for one run. Refuses one that is in use, or holds another experiment."""
    with _usable(folder) if isinstance(folder, ObjectPath) else _locked(folder):
        _check_not_partial(folder)
        # The workers check this too, but only after their imports.
        with contextlib.suppress(OSError, ValidationError), open_step_log(folder) as log:
            if log.read(1):
                stored = RunInfo.model_validate_json((folder / RUN).read_bytes()).experiment
                wanted = Experiment.model_validate(dict(experiment) | {"order": stored.order})  # only the script knows
                check_resumable(stored, wanted, max(list_checkpoints(folder), default=0))
        yield


def _check_not_partial(folder: Location) -> None:
    """Training would go back to an earlier checkpoint or to step 1, and replace the model that was fetched."""
    with contextlib.suppress(OSError, ValidationError):
        if isinstance(folder, Path) and (folder / FETCHED).exists():
            step = Completion.model_validate_json((folder / COMPLETED).read_bytes()).step
            if step not in list_checkpoints(folder):
                problem = f"{folder} was fetched without its last checkpoint"
                raise SettingError(_FLAG, f"{problem}. To go on from it, fetch it again with --checkpoints")


@contextlib.contextmanager
def _usable(folder: ObjectPath) -> Iterator[None]:
    """The main worker's lease keeps other runs out."""
    try:
        check_conditional_writes(folder, _FLAG)
    except OSError as error:
        raise SettingError(_FLAG, f"{folder} cannot be written: {error.strerror}") from None
    yield


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise SettingError(_FLAG, f"{folder} cannot be used as a folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingError(_FLAG, f"another run is using {folder}") from None
        yield
