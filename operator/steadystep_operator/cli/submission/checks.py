"""What can be seen to be amiss with a job's code before it is shipped."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from steadystep_operator.api.template import Container
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.submission.folder import Selection
from steadystep_operator.cli.submission.manifests import PYTHON
from steadystep_operator.cli.submission.unpack import REQUIREMENTS

_PROJECT = re.compile(r"[A-Za-z0-9][\w.-]*(?=\s*(?:$|[\[<>=!~;@]))")
_PINNED = re.compile(r"[^;]*(==[^*;]*(;|$)|@.*(@[0-9a-f]{40}|\.whl|\.tar\.gz))")
_IN_EVERY_IMAGE = ("torch", "numpy", "steadystep")


def check_script(container: Container, selection: Selection) -> Iterator[str]:
    """Raises if the command's script is missing. Yields a warning if it is the image's."""
    if (script := _script(container)) is None:
        return
    field = f"spec.template.spec.containers[{container.name}].command"
    if posixpath.isabs(script):
        yield f"{field}: runs {script} of the image; a file of the folder is named by its relative path"
    elif script not in selection.files and not any(_is_within(script, link) for link in selection.links):
        reasons = (f"is left out ({why})" for name, why in selection.left_out.items() if _is_within(script, name))
        raise UsageError(f"{field}: {script} {next(reasons, 'is not in the folder of --workdir')}")


def check_forgotten_folder(container: Container, folders: Collection[Path]) -> Iterator[str]:
    """Only a warning, since an image may have the script too. The bundled one has none."""
    if (script := _script(container)) is None or posixpath.isabs(script) or container.working_dir:
        return
    folder = next((one for one in folders if os.path.isfile(one / script)), None)  # noqa: PTH113 - it never raises
    if folder or not container.image:
        yield f"no code is shipped, so {script} must be in the image. To ship it, add --workdir {folder or 'DIR'}"


def has_requirements(selection: Selection) -> bool:
    return REQUIREMENTS in selection.files or REQUIREMENTS in selection.links


def check_requirements(selection: Selection) -> Iterator[str]:
    if REQUIREMENTS in selection.left_out:
        yield f"{REQUIREMENTS} is left out ({selection.left_out[REQUIREMENTS]}), so nothing is installed"
    if not (file := selection.files.get(selection.links.get(REQUIREMENTS, REQUIREMENTS))):
        return
    lines = (line.partition("#")[0].strip() for line in file.content.decode("utf-8-sig", "replace").splitlines())
    loose = [found[0] for line in lines if (found := _PROJECT.match(line)) and not _PINNED.match(line)]
    if loose := [name for name in loose if name not in _IN_EVERY_IMAGE and name not in selection.files]:
        yield (
            f"{REQUIREMENTS} does not pin {', '.join(loose)} with ==. Each pod installs for itself, so one that "
            "joins later may get other versions of what the image lacks"
        )


def _script(container: Container) -> str | None:
    program, *arguments = [word for word in container.argv if word != "-u"] or [""]
    is_named = PYTHON.fullmatch(program) and arguments and arguments[0].endswith(".py") and "$(" not in arguments[0]
    return posixpath.normpath(arguments[0]) if is_named else None


def _is_within(path: str, outer: str) -> bool:
    return f"{path}/".startswith(f"{outer.rstrip('/')}/")
