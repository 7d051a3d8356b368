"""The output folder of a local run."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from steadystep.contract.model import JsonModel
from steadystep.contract.output import RUN, RunInfo, check_resumable, list_checkpoints
from steadystep.contract.settings import Experiment, SettingError
from steadystep.contract.steplog import STEP_LOG

FETCHED = ".fetched.json"

_FLAG = "--output"


class Fetched(JsonModel):
    """.fetched.json: what `steadystep fetch` has put into a folder, and so may replace."""

    version: Literal[1] = 1
    source: str
    sha256: dict[str, str]  # by the file's name


@contextlib.contextmanager
def reserved(folder: Path, experiment: Experiment) -> Iterator[None]:
    """Hold the folder for one run. Refuses one that is in use, or holds another experiment."""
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
        # The workers check this too, but only after their imports.
        with contextlib.suppress(OSError, ValidationError):
            if (folder / STEP_LOG).stat().st_size:
                stored = RunInfo.model_validate_json((folder / RUN).read_bytes()).experiment
                check_resumable(stored, experiment, max(list_checkpoints(folder), default=0))
        yield
