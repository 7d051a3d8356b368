"""Mistakes that the person at the terminal can put right."""

from importlib.util import find_spec
from typing import Literal

from pydantic import ValidationError

_MODULES = {
    "trainer": ("torch", "numpy"),
    "operator": ("kopf", "kubernetes", "prometheus_client", "pythonjsonlogger", "aiohttp", "numpy"),
    "simulate": ("numpy",),
    "plot": ("numpy", "matplotlib"),
    "tensorboard": ("tensorboard",),
}


class UsageError(Exception):
    """Printed as plain text, with exit status 2."""


def require_extra(extra: Literal["trainer", "operator", "simulate", "plot", "tensorboard"], *more: str) -> None:
    """`more` are modules of the extra that few commands need."""
    if missing := [module for module in (*_MODULES[extra], *more) if find_spec(module) is None]:
        raise UsageError(f"this command needs {', '.join(missing)}: install the extra 'steadystep[{extra}]'")


def first_problem(error: ValidationError) -> str:
    detail = error.errors()[0]
    field = ".".join(map(str, detail["loc"]))
    return f"{field}: {detail['msg']}" if field else detail["msg"]
