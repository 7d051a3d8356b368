"""Tells a script which import to change as its stock trainer begins to train, and not once it has finished."""

import functools
import gc
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The module of each stock Trainer, and the method that trains.
_LOOPS = {"transformers.trainer": "train", "lightning.pytorch.trainer.trainer": "fit"}
# By package and class, those that have a stand-in of the same name.
_STAND_INS = {("transformers", "Trainer"), ("trl", "SFTTrainer"), ("trl", "DPOTrainer"), ("lightning", "Trainer")}
_IMPORTS_OURS = re.compile(r"\s*(from|import) steadystep\b")


def watch_stock_trainers() -> None:
    """Imports nothing: the script may have to set variables first."""
    for name in _LOOPS.keys() & sys.modules.keys():
        _watch(sys.modules[name])
    sys.meta_path.insert(0, _WatchOnImport())


class _WatchOnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _LOOPS or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            _watch(module)

        vars(spec.loader)["exec_module"] = execute_and_watch
        return spec


def _watch(module: ModuleType) -> None:
    method = _LOOPS[module.__name__]
    stock = getattr(module.Trainer, method)

    @functools.wraps(stock)
    def checked(trainer: object, *args: Any, **kwargs: Any) -> Any:
        lineage = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(trainer).__mro__]
        if "steadystep" not in dict(lineage):
            _tell(lineage)
        return stock(trainer, *args, **kwargs)

    setattr(module.Trainer, method, checked)


def _tell(lineage: Sequence[tuple[str, str]]) -> None:
    from steadystep.training.base.errors import Refusal
    from steadystep.training.link.opening import refusals_reported
    from steadystep.training.link.relaunch import RelaunchLink
    from steadystep.training.link.reporter import log

    if any(type(one) is RelaunchLink for one in gc.get_objects()):
        return  # the job's own training has begun, and this is something on the side
    package, name = next(one for one in lineage if one[0] in dict(_STAND_INS))
    remedy = (
        f"Change its import to `from steadystep.integrations.{package} import {name}`, or set"
        if (package, name) in _STAND_INS
        else "It has no integration, so set"
    )
    message = f"{package}.{name} does not train through Steadystep. {remedy} resizeStrategy to Recreate."
    if _script_imports_ours():  # so this may only prepare for the job's own training
        log.warning("steadystep: warning: %s", message)
        return
    with refusals_reported():
        raise Refusal(message)


def _script_imports_ours() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is not globals())
    callers = itertools.takewhile(lambda frame: frame.f_globals.get("__package__") != __package__, frames)
    return any(_IMPORTS_OURS.match(line) for one in callers for line in linecache.getlines(one.f_code.co_filename))
