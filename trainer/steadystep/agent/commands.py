"""Reads a job's command, to tell whether it can be run in a fork of an interpreter that is already warm."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from steadystep.contract.expansion import escape


@dataclass(frozen=True)
class PythonCommand:
    target: str  # a script's path, or a module's name
    is_module: bool
    arguments: Sequence[str]


def python_command(command: Sequence[str]) -> PythonCommand | None:
    """None for any other program, and for interpreter options that a running interpreter cannot take on."""
    if not re.fullmatch(r"python[\d.]*", PurePath(command[0]).name):
        return None
    match command[2:] if command[1:2] == ["-u"] else command[1:]:  # a worker's output is unbuffered anyway
        case ["-m", module, *arguments]:
            return PythonCommand(module, is_module=True, arguments=arguments)
        case [script, *arguments] if not script.startswith("-"):
            return PythonCommand(script, is_module=False, arguments=arguments)
    return None


def under_standby(command: Sequence[str]) -> list[str]:
    """The standby gets the command unexpanded, and fills it in at each launch."""
    python = command[0] if python_command(command) else sys.executable
    return [python, "-P", "-m", "steadystep.relaunch", *map(escape, command)]
