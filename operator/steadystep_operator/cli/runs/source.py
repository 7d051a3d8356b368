"""An output folder to copy from, wherever it is."""

import contextlib
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Protocol

from steadystep.contract.output import CHECKPOINTS
from steadystep.contract.steplog import STEP_LOG
from steadystep.store import Location, list_checkpoints, open_step_log
from steadystep_operator.cli.base.errors import UsageError

_PIECE_BYTES = _SMALL_BYTES = 2**20
_KEYS = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SKIP_SIGNATURE"),
    "az": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_", "AZURE_CLIENT_ID"),
}
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


class Source(Protocol):
    """A name is relative to the folder, and no more trustworthy than its writers. A missing file raises OSError."""

    place: str  # in words, and the same each time for one folder

    def files(self, folder: str = "") -> list[str]:
        """At any depth, but for hidden ones."""

    def checkpoints(self) -> dict[int, str]:
        """By step, the folders of those that a run can go on from."""

    def read(self, name: str) -> tuple[int, Generator[bytes, None, None]]:
        """The file's size, and its bytes in pieces. What is added to it meanwhile is left out."""


class DirectSource:
    """A folder of this machine, or one in a bucket, which is read with the user's own credentials."""

    def __init__(self, folder: Location) -> None:
        self._folder, self.place = folder, str(folder.absolute())

    def files(self, folder: str = "") -> list[str]:
        top = self._folder / folder if folder else self._folder
        paths = filter(Path.is_file, top.rglob("*")) if isinstance(top, Path) else top.objects()
        names = (str(path.absolute()).removeprefix(f"{self.place}/") for path in paths)
        return sorted(name for name in names if "/." not in f"/{name}")

    def checkpoints(self) -> dict[int, str]:
        return {step: f"{CHECKPOINTS}/{path.name}" for step, path in list_checkpoints(self._folder).items()}

    def read(self, name: str) -> tuple[int, Generator[bytes, None, None]]:
        file = open_step_log(self._folder) if name == STEP_LOG else (self._folder / name).open("rb")
        size = file.seek(0, os.SEEK_END)

        def pieces() -> Generator[bytes, None, None]:
            with file:
                file.seek(0)
                while piece := file.read(min(_PIECE_BYTES, size - file.tell())):
                    yield piece

        return size, pieces()


def missing_credentials(uri: str) -> str | None:
    """What to say if the user has set none for this store."""
    scheme = uri.partition("://")[0]
    if scheme not in _KEYS or any(name.startswith(_KEYS[scheme]) for name in os.environ):
        return None
    if scheme == "gs" and Path(_GCLOUD_LOGIN).expanduser().exists():
        return None
    return f"{uri} is read with your own credentials, and this shell has none, such as {_KEYS[scheme][0]}"


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = str(error.filename or "").removeprefix(source.place).lstrip("/")
        file = f"{name}: " if name else ""
        problem = f"cannot read {source.place}: {file}{error.strerror or error}"
        raise UsageError(missing_credentials(source.place) or problem) from None


def read_small(source: Source, name: str) -> bytes | None:
    """None if there is no such file."""
    try:
        size, pieces = source.read(name)
        with contextlib.closing(pieces):
            first = next(pieces, b"")  # only a generator that has begun closes its file
            if size > _SMALL_BYTES:
                raise OSError(f"{name} has {size:,} bytes, which is more than Steadystep writes there")
            return first + b"".join(pieces)
    except FileNotFoundError:
        return None
