"""Files in torch's format, with their checksums."""

import hashlib
import io
from typing import Any, BinaryIO, cast

import torch

from steadystep.store import Location


class DamagedCheckpoint(Exception):
    """A checkpoint that is not what its manifest says."""


class Digesting:
    """Passes bytes on to a file, so that they need not be read again for their checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest, self.flush = file, hashlib.sha256(), file.flush

    def write(self, data: bytes | memoryview) -> int:
        self.digest.update(data)
        return self._file.write(data)


def save_tensors(value: Any, file: Any) -> None:
    try:
        torch.save(value, file)
    except RuntimeError as error:  # how torch reports a failed write
        raise OSError(str(error.__context__ or error)) from error


def save_digested(value: Any, file: BinaryIO) -> str:
    """Returns the file's SHA-256."""
    save_tensors(value, digesting := Digesting(file))
    return digesting.digest.hexdigest()


def check_file(path: Location, sha256: str | None) -> None:
    try:
        with path.open("rb") as file:
            if hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest() != sha256:
                raise DamagedCheckpoint(f"{path.name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError):  # any other OSError may pass, and must not cost a good checkpoint
        raise DamagedCheckpoint(f"its {path.name} is missing") from None


def load_checked(path: Location, sha256: str | None) -> Any:
    check_file(path, sha256)
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)
