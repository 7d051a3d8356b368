"""Reads the JSON files in an output folder."""

from pydantic import ValidationError

from steadystep.store import Location
from steadystep_operator.cli.base.arguments import Model
from steadystep_operator.cli.base.errors import UsageError, first_problem


def read_stored(path: Location, model: type[Model]) -> Model | None:
    try:
        return model.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except ValidationError as error:
        raise UsageError(f"{path}: {first_problem(error)}") from None
