"""Checks what a command is given."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from steadystep.contract import env
from steadystep.contract.model import JsonModel
from steadystep_operator.api.names import DNS_LABEL
from steadystep_operator.cli.base.errors import UsageError, first_problem

Model = TypeVar("Model", bound=JsonModel)

_KINDS = (".png", ".svg", ".pdf")


def check_local(option: str, path: Path) -> None:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", str(path)):  # pathlib has dropped a URI's second slash
        raise UsageError(f"{option}: must be a local path, not a URI")


def check_picture(option: str, path: Path) -> None:
    check_local(option, path)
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


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{place}: cannot be read: {error.strerror or error}") from None


def check_namespace(name: str, hint: str = "") -> None:
    if not re.fullmatch(DNS_LABEL, name):
        raise UsageError(f"--namespace: {name!r} is not the name of a namespace{hint}")


def read_timeouts(model: type[Model]) -> Model:
    try:
        return model.model_validate_json(os.environ.get(env.TIMEOUTS, "{}"))
    except ValidationError as error:
        raise UsageError(f"{env.TIMEOUTS}: {first_problem(error)}") from None
