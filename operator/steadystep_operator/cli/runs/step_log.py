"""Reads the step log in an output folder, and what is charted of each step."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from pydantic import ValidationError

from steadystep.contract.steplog import STEP_LOG, StepRecord
from steadystep.store import Location, ObjectPath, open_step_log
from steadystep_operator.cli.base.arguments import reading
from steadystep_operator.cli.base.errors import UsageError, first_problem

_MAX_LINE_BYTES = 2**22  # a step of a stream lists the shards that ended in it


class Quantities(NamedTuple):
    """What is charted of a step, in a picture and in TensorBoard."""

    loss: float | None
    learning_rate: float
    workers: int
    samples_per_second: float | None
    global_batch_size: int | None  # these two only under an adaptive batch
    noise_scale: float | None
    grad_norm: float | None


def quantities(step: StepRecord, before: StepRecord | None) -> Quantities:
    # Two main workers may have two clocks, so time can seem to run backwards.
    seconds = step.time - before.time if before and before.step == step.step - 1 else 0
    speed = step.samples / seconds if seconds > 0 else None
    return Quantities(
        step.loss, step.lr, step.world_size, speed, step.global_batch_size, step.noise_scale, step.grad_norm
    )


class StepReader:
    def __init__(self, folder: Location) -> None:
        self._folder, self._path = folder, folder / STEP_LOG
        self._lines, self._last_line = 0, b""
        with self._explained():
            self._file: BinaryIO = open_step_log(folder)

    def close(self) -> None:
        self._file.close()

    def reopen(self) -> bool:
        """To see what has been added. False if the log has been cut back or replaced, so that it must be read anew."""
        with self._explained():
            position = self._file.tell()
            self._file.close()
            self._file = open_step_log(self._folder)
            self._file.seek(position - len(self._last_line))
            return self._file.read(len(self._last_line)) == self._last_line

    def more(self, *, may_be_torn: bool) -> Iterator[StepRecord]:
        """The steps since the last call. A last line that may be torn is left for the next."""
        with self._explained():
            while line := self._file.readline(_MAX_LINE_BYTES):
                try:
                    record = StepRecord.model_validate_json(line.removeprefix(b"\xef\xbb\xbf"))
                except ValidationError as error:
                    if may_be_torn and not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
                        self._file.seek(-len(line), os.SEEK_CUR)
                        return
                    if line.strip():
                        raise UsageError(f"{self._path}, line {self._lines + 1}: {first_problem(error)}") from None
                else:
                    yield record
                self._lines, self._last_line = self._lines + line.endswith(b"\n"), line

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            if isinstance(self._folder, ObjectPath):
                with reading(self._folder):
                    self._folder.iterdir()  # only a listing tells a missing bucket from a missing object
            raise UsageError(f"{self._path.parent}: not a run's output folder, as it has no {STEP_LOG}") from None
        except OSError as error:
            raise UsageError(f"{self._path}: cannot be read: {error.strerror}") from None


def read_steps(folder: Location, *, may_be_torn: bool = False) -> Iterator[StepRecord]:
    with contextlib.closing(StepReader(folder)) as reader:
        yield from reader.more(may_be_torn=may_be_torn)
