"""Resize the job, not the experiment."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steadystep.training.run import Loss, Run, Step, Tracker

__all__ = ["Loss", "Run", "Step", "Tracker"]


def __getattr__(name: str) -> object:
    # Imported on demand: the operator and the agent use this package without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module("steadystep.training.run"), name)
    except ModuleNotFoundError as missing:
        if missing.name not in ("torch", "numpy"):
            raise
        raise ImportError(f"steadystep.{name} needs {missing.name}: install the extra 'steadystep[trainer]'") from None
