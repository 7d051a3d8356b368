"""Turns a fresh fork into the job's command."""

import atexit
import contextlib
import gc
import io
import os
import runpy
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from steadystep.agent.commands import PythonCommand, python_command
from steadystep.relaunch.preloading import import_root
from steadystep.relaunch.stock_trainers import watch_stock_trainers

_CANNOT_START = 127


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    os.environ.clear()
    os.environ.update(variables)
    python, torch = python_command(command), sys.modules.get("torch")
    if python is None or (torch and torch.cuda.is_initialized()):
        _execute(command)
    code = 0
    try:
        _run(python)
    except SystemExit as leaving:
        code = _exit_code(leaving)
    except BaseException as error:
        code, sys.last_value = 1, error  # as Python leaves it for exit handlers
        with contextlib.suppress(SystemExit):
            sys.excepthook(type(error), error.with_traceback(_from_script(error)), error.__traceback__)
    # Python's own way out, but for unloading the modules, which takes a second of every resize.
    with contextlib.suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    _flush_open_files()
    os._exit(code)


def _flush_open_files() -> None:
    """Looks only at what this launch has made: the preloaded objects are frozen."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def _execute(command: Sequence[str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell would inherit that
    try:
        os.execvp(command[0], list(command))
    except (OSError, ValueError) as error:
        print(f"The command {command[0][:200]!r} cannot be started: {error}", file=sys.stderr, flush=True)
        os._exit(_CANNOT_START)


def _run(python: PythonCommand) -> None:
    if "torch" in sys.modules:
        from steadystep.training.data.seeding import seed_generators
        from steadystep.training.link.relaunch import hand_over_on_peer_error

        seed_generators(int.from_bytes(os.urandom(8)))  # or every launch would draw what the first one drew
        hand_over_on_peer_error()
    watch_stock_trainers()
    sys.argv = [python.target, *python.arguments]
    sys.path.insert(0, str(import_root(python)))
    if python.is_module:
        runpy.run_module(python.target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(Path(python.target).absolute()), run_name="__main__")


def _exit_code(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        return leaving.code or 0
    print(leaving.code, file=sys.stderr)
    return 1


def _from_script(error: BaseException) -> TracebackType | None:
    """The traceback without the frames that ran the script."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        entry = entry.tb_next
    return entry
