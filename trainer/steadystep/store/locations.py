"""From what a user wrote to a folder of either kind."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, TypeAlias

from steadystep.contract import env
from steadystep.contract.settings import SettingError
from steadystep.contract.uris import FOLDER_URI, FORM, SCHEMES, is_uri
from steadystep.store.objects import ObjectPath

Location: TypeAlias = Path | ObjectPath


def locate(place: str | os.PathLike[str], field: str = "DIR") -> Location:
    """`field` is named in the SettingError for an address that cannot be used."""
    text = re.sub(f"^({'|'.join(SCHEMES)}):/(?!/)", r"\1://", os.fspath(place))  # pathlib drops the second slash
    if not is_uri(text):
        return Path(text)
    if not re.fullmatch(FOLDER_URI, text) or not text.isprintable():
        raise SettingError(field, f"{text[:200]!r} should be a local folder, or {FORM}")
    scheme, _, rest = text.partition("://")
    bucket, _, key = rest.rstrip("/").partition("/")
    return ObjectPath(f"{scheme}://{bucket}", key)


def job_output(variables: Mapping[str, str]) -> Location:
    """Of a job's process. With object storage, OUTPUT_DIR is only for the script's own files."""
    return locate(env.job_settings(variables).output_uri or variables[env.OUTPUT_DIR])


@contextlib.contextmanager
def create_file(path: Location) -> Iterator[BinaryIO]:
    """Afterwards it would outlive this machine."""
    if isinstance(path, ObjectPath):
        with path.create() as file:
            yield file
    else:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
