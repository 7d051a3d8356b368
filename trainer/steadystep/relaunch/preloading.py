"""Imports the libraries that a script will import, so that its launches need not."""

import ast
import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from steadystep.agent.commands import PythonCommand, python_command

# What every script comes to need. The first optimizer imports torch._dynamo, which takes as long as torch does.
_ALWAYS = ("import torch._dynamo", "import steadystep.training.run")
_SETS_UP_IMPORTS = re.compile(r"environ(\[[^]]*\] = |\.setdefault|\.update)|putenv|sys\.path")


class _ImportsAreSetUp(Exception):
    """The script changes its env or its path, and what it imports from here on may depend on that."""


def import_root(command: PythonCommand) -> Path:
    """What python would put first on sys.path."""
    return Path.cwd() if command.is_module else Path(command.target).resolve().parent


def preload(command: Sequence[str]) -> None:
    """The script's own modules are only read: they run afresh in each launch, with its env."""
    if not (python := python_command(command)):
        return
    # Or a library that asks whether there is a GPU would start CUDA, which no fork can use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    root = import_root(python)
    script = _source_of(python.target, root) if python.is_module else Path(python.target)
    with contextlib.suppress(_ImportsAreSetUp):
        for statement in _library_imports(script, root, set()) if script else ():
            _run(statement)
        for statement in _ALWAYS:
            _run(statement)


def _run(statement: str) -> None:
    with contextlib.suppress(Exception):  # the script will meet the same error, and show where
        exec(statement, {})


def _library_imports(source: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    if source in seen:
        return
    seen.add(source)
    try:
        statements = ast.parse(source.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            imports = [(alias.name, f"import {alias.name}") for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            imports = [(statement.module, ast.unparse(statement))]
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _SETS_UP_IMPORTS.search(
            ast.unparse(statement)
        ):
            raise _ImportsAreSetUp
        else:
            continue
        for module, text in imports:
            if not _is_own(module.partition(".")[0], root):
                yield text
            elif own := _source_of(module, root):
                yield from _library_imports(own, root, seen)


def _is_own(name: str, root: Path) -> bool:
    found = PathFinder.find_spec(name, [str(root)])
    # A folder with no __init__.py gives way to an installed package of its name.
    return found is not None and (found.origin is not None or PathFinder.find_spec(name, sys.path) is None)


def _source_of(module: str, root: Path) -> Path | None:
    places = [Path(folder, *module.split(".")) for folder in (str(root), *sys.path)]
    files = (file for place in places for file in (Path(f"{place}.py"), place / "__main__.py", place / "__init__.py"))
    return next((file for file in files if file.is_file()), None)
