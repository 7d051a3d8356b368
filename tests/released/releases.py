"""The releases that today's code is held to, taken from git history."""

import compileall
import contextlib
import io
import os
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest

from support.needs import unavailable

# For a new release, add its commit here, and to stored/VERSION/ a TrainingJob that its operator wrote in each phase.
RELEASES = {"0.1.0": "ef70ef93656e22f55464cfb5432de664255fed44"}
ROOT = Path(__file__).parents[2]

_PROGRAM = """#!{python}
import sys
import {module} as program

assert program.__file__.startswith({root!r}), f"not the release's: {{program.__file__}}"
sys.exit(program.{function}())
"""


class Today:
    """The working tree, as it is installed."""

    root = ROOT
    programs = Path(sys.executable).parent

    @property
    def env(self) -> dict[str, str]:
        """What makes a new process run this tree's code."""
        return {"PYTHONPATH": os.pathsep.join(self.sources)}

    @property
    def project(self) -> dict:
        return tomllib.loads((self.root / "pyproject.toml").read_text())["project"]

    @property
    def sources(self) -> list[str]:
        settings = tomllib.loads((self.root / "pyproject.toml").read_text())
        packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        return [str((self.root / package).parent) for package in packages]

    def imported(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, this process imports this tree's packages."""
        return contextlib.nullcontext()

    def steadystep(self, *arguments: object) -> str:
        """The output of a command that starts no process. It runs in this one, which is quicker."""
        output = io.StringIO()
        with (
            self.imported(),
            mock.patch.object(sys, "argv", ["steadystep", *map(str, arguments)]),
            contextlib.redirect_stdout(output),
        ):
            main = resolve_name(self.project["scripts"]["steadystep"])
            assert Path(main.__code__.co_filename).is_relative_to(self.root)
            with pytest.raises(SystemExit) as ending:
                main()
        assert not ending.value.code, output.getvalue()
        return output.getvalue()


class Release(Today):
    """A released tree, unpacked into a folder, with the programs that pip would make of it."""

    def __init__(self, version: str, folder: Path) -> None:
        self.root, self.programs = folder, folder / "bin"
        self.stored_jobs = Path(__file__).with_name("stored") / version
        self._modules: dict[str, object] = {}
        _unpack(RELEASES[version], folder)
        for source in self.sources:
            compileall.compile_dir(source, quiet=1)
        self.programs.mkdir()
        for name, target in self.project["scripts"].items():
            module, function = target.split(":")
            text = _PROGRAM.format(python=sys.executable, module=module, function=function, root=str(folder))
            (self.programs / name).write_text(text)
            (self.programs / name).chmod(0o755)

    @contextlib.contextmanager
    def imported(self) -> Iterator[None]:
        todays = _swap_modules(self._modules)
        try:
            with mock.patch.object(sys, "path", [*self.sources, *sys.path]):
                yield
        finally:
            self._modules = _swap_modules(todays)


TODAY = Today()


def _unpack(commit: str, folder: Path) -> None:
    try:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
    except (OSError, subprocess.CalledProcessError):
        unavailable(f"needs the commit {commit[:7]}: use a clone with its history, or run `git fetch --unshallow`")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)


def _swap_modules(others: dict) -> dict:
    """Returns those that were loaded."""
    loaded = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("steadystep")}
    sys.modules.update(others)
    return loaded
