"""How the operator writes its own log."""

import logging
from enum import StrEnum


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def start_logging(style: LogFormat) -> None:
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler()
    if style is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
        handler.setFormatter(JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp="time"))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("kopf").setLevel(logging.ERROR)  # it warns that signals do not reach its thread
