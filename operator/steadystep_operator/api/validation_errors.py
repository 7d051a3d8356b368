"""Says what is wrong with a job, field by field, in the API server's terms."""

import json
from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from steadystep.contract.settings import SettingError
from steadystep_operator.api.parsing import path_of
from steadystep_operator.api.schema import field_paths, structural_schema
from steadystep_operator.api.spec import TrainingJobSpec

MAX_PROBLEMS = 20
_MAX_VALUE_LENGTH = 60
_EXPECTED = {
    "int_type": "an integer",
    "float_type": "a number",
    "string_type": "a string (put it in quotes)",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def describe(error: ValidationError) -> list[str]:
    """One line for each mistake, starting with the field's path."""
    details = [(path_of(detail["loc"]), detail) for detail in error.errors(include_url=False)[:MAX_PROBLEMS]]
    meant = {path: _meant_field(path) for path, detail in details if detail["type"] == "extra_forbidden"}
    lines = []
    for path, detail in details:
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, SettingError):
            lines.append(str(cause))
        elif path in meant:
            lines.append(f"{path}: unknown field" + (f"; did you mean {meant[path]}?" if meant[path] else ""))
        elif detail["type"] != "missing":
            lines.append(f"{path}: {_complaint(detail)}")
        elif path not in meant.values():
            lines.append(f"{path}: required")
    if error.error_count() > MAX_PROBLEMS:
        lines.append(f"and {error.error_count() - MAX_PROBLEMS} more")
    return lines


def closest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    by_letters = {_letters(candidate): candidate for candidate in known}
    matches = get_close_matches(_letters(name), by_letters, n=1, cutoff=cutoff)
    return by_letters[matches[0]] if matches else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _meant_field(path: str) -> str | None:
    parent, _, name = path.rpartition(".")
    known = ["apiVersion", "kind", "metadata", "spec", *field_paths(structural_schema(TrainingJobSpec), "spec")]
    anywhere = {field.rpartition(".")[2]: field for field in reversed(known)}
    beside = {field.rpartition(".")[2]: field for field in known if field.rpartition(".")[0] == parent}
    for fields, cutoff in ((beside, 0.8), (anywhere, 0.8), (beside, 0.55)):
        if match := closest(name, fields, cutoff):
            return fields[match]
    return None


def _complaint(detail: ErrorDetails) -> str:
    value = json.dumps(detail["input"], ensure_ascii=False, default=str)
    if len(value) > _MAX_VALUE_LENGTH:
        value = value[:_MAX_VALUE_LENGTH] + "..."
    if detail["type"] in _EXPECTED:
        return f"should be {_EXPECTED[detail['type']]}, not {value}"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    return f"{message}, not {value}"
