"""The files that a command may draw into."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from steadystep_operator.cli.base.errors import UsageError

_KINDS = (".png", ".svg", ".pdf")


def check_picture(option: str, path: Path) -> None:
    if path.suffix.lower() not in _KINDS:
        raise UsageError(f"{option}: {path} must end in one of {', '.join(_KINDS)}")
    if not path.parent.is_dir():
        raise UsageError(f"{option}: there is no folder {path.parent}")


@contextlib.contextmanager
def writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{option}: {path}: {error.strerror or error}") from None
