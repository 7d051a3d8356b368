"""What a fetch takes, and in which order, so that the copy is a whole run even while the source trains."""

import contextlib
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from pydantic import ValidationError

from steadystep.contract.output import CHECKPOINTS, COMPLETED, FROZEN_NAME, LOGS, MANIFEST, MODEL, ORDER, RUN, Manifest
from steadystep.contract.steplog import EVALUATIONS, STEP_LOG
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.fetching.target import Target, is_plain_name
from steadystep_operator.cli.runs.source import Source, read_small

Track = Callable[[str, int, Iterable[bytes]], Iterable[bytes]]  # shows a file's progress

_ROUNDS = 3  # of looking for a checkpoint that lasts until it has been read
_PIECE_BYTES = 2**20


class Extent(Enum):
    RESULT = auto()  # the model, or until there is one, the newest checkpoint; and the best
    CHECKPOINTS = auto()
    EVERYTHING = auto()


@dataclass
class Outcome:
    has_run: bool = False
    is_complete: bool = False
    checkpoints: dict[int, str] = field(default_factory=dict)  # by step, in the target
    left_out: int = 0  # files that were asked for, and are damaged or badly named


class _Damaged(Exception):
    """At its source."""


class Transfer:
    def __init__(self, source: Source, target: Target, track: Track, warn: Callable[[str], None]) -> None:
        self._source, self._target, self._track, self._warn = source, target, track, warn
        self._outcome = Outcome()

    def run(self, extent: Extent) -> Outcome:
        # In the reverse of the order of writing: each file that is there vouches for those that are read after it.
        outcome, completion = self._outcome, read_small(self._source, COMPLETED)
        info = read_small(self._source, RUN)
        outcome.has_run, outcome.is_complete = info is not None, completion is not None
        if info is None and extent is not Extent.EVERYTHING:
            raise UsageError(self._without_run())
        self._target.check_not_ahead(completion, max(self._source.checkpoints(), default=0))
        if completion is not None:
            self._take_model(completion)
        if info is not None:
            if completion is None or extent is not Extent.RESULT:
                self._take_checkpoints(only_newest=extent is Extent.RESULT)
            self._take_best()
            for name in (EVALUATIONS, ORDER):
                with contextlib.suppress(FileNotFoundError):
                    self._take(name, name)
            self._take_step_log()
            self._target.stage(RUN, [info])
        if extent is Extent.EVERYTHING:
            self._take_the_rest()
        if completion is not None and read_small(self._source, COMPLETED) != completion:
            raise UsageError("the run was extended while it was being fetched; fetch it again")
        self._target.publish()
        return outcome

    def _without_run(self) -> str:
        others = [name for name in self._source.files() if not name.startswith(f"{LOGS}/")]
        hint = f"; --all brings the files that are there, such as {others[0]}" if others else ""
        return f"{self._source.place} holds no run yet, as it has no {RUN}{hint}"

    def _take_model(self, completion: bytes) -> None:
        if not self._target.has(MODEL):
            self._take(MODEL, MODEL)
            if not _is_whole_archive(self._target.staged(MODEL)):
                raise UsageError(f"{MODEL} in {self._source.place} is damaged: it does not match its own checksums")
        self._target.stage(COMPLETED, [completion])

    def _take_checkpoints(self, *, only_newest: bool) -> None:
        taken, damaged = self._outcome.checkpoints, set[int]()
        for _ in range(_ROUNDS):
            listed = {step: path for step, path in self._source.checkpoints().items() if step not in damaged}
            for step in sorted(listed, reverse=True):
                folder = f"{CHECKPOINTS}/step-{step:08d}"
                try:
                    self._take_checkpoint(listed[step], folder)
                    taken[step] = folder
                except (FileNotFoundError, _Damaged) as error:
                    self._target.discard(folder)
                    if self._source.checkpoints().get(step) != listed[step]:
                        break  # it was pruned, as the older ones were before it
                    damaged.add(step)
                    self._leave_out(f"the checkpoint of step {step}", _describe(error))
                if taken and only_newest:
                    return
            if taken or listed.keys() <= damaged:
                return
        raise UsageError("the job prunes its checkpoints faster than they arrive; pause it, and fetch again")

    def _take_best(self) -> None:
        listed, best = self._source.checkpoints(), None
        with contextlib.suppress(_Damaged):
            best = self._manifest(listed[max(listed)])[1].best if listed else None
        if best and best.step in listed.keys() - self._outcome.checkpoints.keys():
            folder = f"{CHECKPOINTS}/step-{best.step:08d}"
            try:
                self._take_checkpoint(listed[best.step], folder)
                self._outcome.checkpoints[best.step] = folder
            except (FileNotFoundError, _Damaged) as error:
                self._target.discard(folder)
                self._leave_out(f"the best checkpoint, of step {best.step}", _describe(error))

    def _take_checkpoint(self, origin: str, folder: str) -> None:
        text, manifest = self._manifest(origin)
        for name, checksum in manifest.sha256.items():
            if "/" in name or not is_plain_name(name):
                raise _Damaged(f"its {MANIFEST} names the file {name[:200]!r}")
            self._take_checked(f"{origin}/{name}", f"{folder}/{name}", checksum)
        for name, file in manifest.frozen.items():
            if self._target.arrived.get(name) != file.sha256:
                self._take_checked(name, name, file.sha256)
        self._target.stage(f"{folder}/{MANIFEST}", [text])

    def _manifest(self, origin: str) -> tuple[bytes, Manifest]:
        text = read_small(self._source, f"{origin}/{MANIFEST}") or b""
        try:
            return text, Manifest.model_validate_json(text)
        except ValidationError:
            raise _Damaged(f"its {MANIFEST} is unreadable, or of a later release") from None

    def _take_checked(self, origin: str, name: str, checksum: str) -> None:
        if not self._target.has(name, checksum) and self._take(origin, name) != checksum:
            self._target.arrived.pop(name)
            self._target.staged(name).unlink()
            raise _Damaged(f"{name.rpartition('/')[2]} does not match its checksum")

    def _take_step_log(self) -> None:
        try:
            size, pieces = self._source.read(STEP_LOG)
        except FileNotFoundError:
            self._target.stage(STEP_LOG, [])
        else:
            self._target.stage(STEP_LOG, _whole_lines(self._track(STEP_LOG, size, pieces)))

    def _take_the_rest(self) -> None:
        own = (RUN, ORDER, STEP_LOG, EVALUATIONS, MODEL, COMPLETED) if self._outcome.has_run else ()
        for name in self._source.files():
            if name in own or (own and (name.startswith(f"{CHECKPOINTS}/step-") or FROZEN_NAME.fullmatch(name))):
                continue
            if not is_plain_name(name):
                self._leave_out(repr(name[:200]), "its name is not safe to use")
                continue
            try:
                self._take(name, name)
            except FileNotFoundError:  # removed since it was listed
                self._target.staged(name).unlink(missing_ok=True)

    def _take(self, origin: str, name: str) -> str:
        return self._target.stage(name, self._track(name, *self._source.read(origin)))

    def _leave_out(self, what: str, why: str) -> None:
        self._outcome.left_out += 1
        self._warn(f"leaving out {what}: {why}")


def _describe(damage: Exception) -> str:
    return f"{damage.filename} is missing" if isinstance(damage, FileNotFoundError) else str(damage)


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Without a last one that is still being written."""
    rest = b""
    for piece in pieces:
        lines, newline, rest = (rest + piece).rpartition(b"\n")
        yield lines + newline
        if len(rest) > _PIECE_BYTES:  # no line is so long, but damage can be
            yield rest
            rest = b""


def _is_whole_archive(path: Path) -> bool:
    """What torch saves is a zip file, with a CRC-32 for each tensor unless the script has turned those off."""
    try:
        with zipfile.ZipFile(path) as archive:
            return not any(entry.CRC for entry in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return False
