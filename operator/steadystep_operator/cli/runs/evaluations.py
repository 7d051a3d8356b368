"""Reads what a run has evaluated."""

from pydantic import ValidationError

from steadystep.contract.steplog import EVALUATIONS, EvaluationRecord
from steadystep.store import Location
from steadystep_operator.cli.base.errors import UsageError, first_problem


def read_evaluations(folder: Location) -> list[EvaluationRecord]:
    """None from a file of this name that the script itself has written."""
    try:
        lines = (folder / EVALUATIONS).read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"{folder / EVALUATIONS}: cannot be read: {error.strerror}") from None
    records: list[EvaluationRecord] = []
    for number, line in enumerate(lines, start=1):
        try:
            records += [EvaluationRecord.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            if not records:
                break
            raise UsageError(f"{folder / EVALUATIONS}, line {number}: {first_problem(error)}") from None
    return records
