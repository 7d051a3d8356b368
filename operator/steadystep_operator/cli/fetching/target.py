"""The folder that a run is fetched into. Files get their names only once all have arrived, and nothing is deleted."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from steadystep.contract.output import CHECKPOINTS, COMPLETED, MODEL, ORDER, RUN
from steadystep.contract.steplog import STEP_LOG
from steadystep.store import list_checkpoints
from steadystep_operator.cli.base.arguments import writing
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.runs.stored import read_stored
from steadystep_operator.local.folder import FETCHED, Fetched

_STAGING = ".fetching"
_LOCK = ".lock"  # the one that `steadystep run` holds
_FIRST_LINE_BYTES = 2**16
_FOLDER = "the whole folder"


def is_plain_name(name: str) -> bool:
    """Whether it stays within the folder, and clear of hidden files such as .git's."""
    parts = name.split("/")
    return name.isprintable() and "\\" not in name and all(part and not part.startswith(".") for part in parts)


class Target:
    def __init__(self, folder: Path, place: str) -> None:
        """Refuses a folder that holds a run which did not come from `place`."""
        self.folder = folder
        self.arrived: dict[str, str] = {}  # by name, the SHA-256 of each staged file
        self._staging = folder / _STAGING
        self._place = place
        before = read_stored(folder / FETCHED, Fetched)
        self._known = before.sha256 if before and before.source == place else {}
        names = [RUN, ORDER, STEP_LOG, MODEL, COMPLETED]
        names += [str(path.relative_to(folder)) for path in folder.glob(f"{CHECKPOINTS}/step-*/*")]
        if foreign := [name for name in names if os.path.lexists(folder / name) and name not in self._known]:
            if before and before.source != place:
                raise self._refusal(f"holds a copy of another run, {before.source}", _FOLDER)
            raise self._refusal(f"holds {foreign[0]}, which is not from this run", _FOLDER if foreign[1:] else "that")

    def staged(self, name: str) -> Path:
        assert is_plain_name(name), name
        return self._staging / name

    def has(self, name: str, sha256: str | None = None) -> bool:
        """Whether the file is there as it was fetched, and has this checksum."""
        known, path = self._known.get(name), self.folder / name
        return known is not None and sha256 in (None, known) and path.is_file() and _sha256(path) == known

    def stage(self, name: str, pieces: Iterable[bytes]) -> str:
        """Returns the file's SHA-256."""
        path, digest = self.staged(name), hashlib.sha256()
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("wb", buffering=0)
        with file:
            for piece in pieces:
                digest.update(piece)
                with self._writing():
                    while piece:
                        piece = piece[file.write(piece) :]
            with self._writing():
                os.fsync(file.fileno())
        self.arrived[name] = digest.hexdigest()
        return self.arrived[name]

    def discard(self, folder: str) -> None:
        shutil.rmtree(self.staged(folder), ignore_errors=True)
        self.arrived = {name: digest for name, digest in self.arrived.items() if not name.startswith(f"{folder}/")}

    def check_not_ahead(self, completion: bytes | None, newest_checkpoint: int) -> None:
        """The folder may have the only copy of a model or a checkpoint that the run has left behind."""
        if (self.folder / MODEL).exists() and not (completion and self.has(COMPLETED, _digest(completion))):
            problem = f"holds the {MODEL} of an earlier end of this run, which has gone on since"
            raise self._refusal(problem, f"that and {COMPLETED}")
        if (self.folder / COMPLETED).exists() and completion is None:
            raise self._refusal(f"holds the {COMPLETED} of an earlier end of this run, which has gone on since")
        if (step := max(list_checkpoints(self.folder), default=0)) > newest_checkpoint and completion is None:
            raise self._refusal(f"holds a checkpoint of step {step}, and the run has gone back to before it")

    def publish(self) -> None:
        with self._writing():
            self._check_replaceable()
            record = self._staging / FETCHED
            record.write_text(Fetched(source=self._place, sha256=self._known | self.arrived).model_dump_json(indent=2))
            for name in sorted(self.arrived, key=lambda name: name == COMPLETED):
                path = self.folder / name
                if self.staged(name).exists():  # or it has moved with its folder
                    whole = next(part for part in [*reversed(path.parents), path] if not part.is_dir())
                    (self._staging / whole.relative_to(self.folder)).replace(whole)
            record.replace(self.folder / FETCHED)

    def _check_replaceable(self) -> None:
        for name, digest in self.arrived.items():
            path = self.folder / name
            if not path.parent.resolve().is_relative_to(self.folder.resolve()):
                raise self._refusal(f"has a link that would lead {name} out of it")
            if blocker := next((one for one in path.parents if os.path.lexists(one) and not one.is_dir()), None):
                raise self._refusal(f"holds a file {blocker.name}, where the run has a folder")
            if os.path.lexists(path) and not (path.is_file() and _sha256(path) in (digest, self._known.get(name))):
                raise self._refusal(f"holds {name}, which was {'changed' if name in self._known else 'made'} here")
        # A line has the time of its step, so the first tells two runs of one job file apart.
        ours = _first_line(self.folder / STEP_LOG)
        if ours and STEP_LOG in self.arrived and ours != _first_line(self.staged(STEP_LOG)):
            problem = f"holds an earlier run from {self._place}, where training has since started over"
            raise self._refusal(problem, _FOLDER)

    def _refusal(self, problem: str, in_the_way: str = "that") -> UsageError:
        return UsageError(f"DIR: {self.folder} {problem}. Fetch into another folder, or move {in_the_way} away")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing("DIR", self.folder)


@contextlib.contextmanager
def open_target(folder: Path, place: str) -> Iterator[Target]:
    """A fetch that fails leaves the folder as it was."""
    with contextlib.ExitStack() as undo:
        with writing("DIR", folder):
            for made in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
                made.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, made)
            is_new = not (folder / _LOCK).exists()
            _lock(undo.enter_context((folder / _LOCK).open("ab")), folder)
            if is_new:
                undo.callback((folder / _LOCK).unlink, missing_ok=True)
            shutil.rmtree(folder / _STAGING, ignore_errors=True)  # of a fetch that was killed
            (folder / _STAGING).mkdir()
            undo.callback(shutil.rmtree, folder / _STAGING, ignore_errors=True)
            target = Target(folder, place)
        yield target


def _lock(file: BinaryIO, folder: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"DIR: a run or another fetch is using {folder}") from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _first_line(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.readline(_FIRST_LINE_BYTES)
    return b""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
