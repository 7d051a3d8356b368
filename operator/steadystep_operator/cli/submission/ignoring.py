"""The .gitignore files that apply in a folder, whether or not it is in a repository."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pathspec import GitIgnoreSpec
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

# git holds a pattern against each name on a path in turn, where pathspec lets one that matches a folder speak for all
# below it. So the last name of a path, and of a pattern, gets a mark that no other has.
_FILE, _FOLDER, _EITHER = "\0f", "\0d", "\0?"


@dataclass(frozen=True)
class IgnoreRules:
    specs: tuple[tuple[Path, GitIgnoreSpec], ...] = ()  # each with its folder, the innermost first

    @classmethod
    def above(cls, folder: Path) -> Self:
        """Those of the enclosing repository, if there is one."""
        top = next((one for one in (folder, *folder.parents) if (one / ".git").exists()), folder)
        rules = cls()._with(top / ".git/info/exclude", top)
        for parent in reversed(folder.parents):
            if parent.is_relative_to(top):
                rules = rules.within(parent)
        return rules

    def within(self, folder: Path) -> Self:
        return self._with(folder / ".gitignore", folder)

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        mark = _FOLDER if is_folder else _FILE
        verdicts = (spec.check_file(path.relative_to(folder).as_posix() + mark).include for folder, spec in self.specs)
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def _with(self, file: Path, folder: Path) -> Self:
        if not file.is_file():
            return self
        # As the names that they are held against are decoded, whatever the locale.
        patterns = list(_patterns(os.fsdecode(file.read_bytes().removeprefix(codecs.BOM_UTF8))))
        return type(self)(((folder, GitIgnoreSpec(patterns, backend="simple")), *self.specs))


def _patterns(text: str) -> Iterator[GitIgnoreSpecPattern]:
    for line in re.split(r"\r\n?|\n", text):
        pattern = re.sub(r"(?<!\\) +$", "", line)
        name = re.sub(r"(?<=/)\*\*$", "**/*", pattern.removesuffix("/"))
        marked = name + (_FOLDER if pattern.endswith("/") else _EITHER)
        with contextlib.suppress(ValueError, re.error):  # for git, a broken pattern matches nothing
            yield GitIgnoreSpecPattern(marked)
