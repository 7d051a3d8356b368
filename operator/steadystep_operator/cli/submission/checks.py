"""What can be seen to be amiss with a job's code before it is shipped. Pure."""

import posixpath
import re
from collections.abc import Iterator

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
    program, *arguments = [word for word in container.argv if word != "-u"] or [""]
    if not (PYTHON.fullmatch(program) and arguments and arguments[0].endswith(".py")) or "$(" in arguments[0]:
        return
    field, script = f"spec.template.spec.containers[{container.name}].command", posixpath.normpath(arguments[0])
    if posixpath.isabs(script):
        yield f"{field}: runs {script} of the image; a file of the folder is named by its relative path"
    elif script not in selection.files and not any(_is_within(script, link) for link in selection.links):
        reasons = (f"is left out ({why})" for name, why in selection.left_out.items() if _is_within(script, name))
        raise UsageError(f"{field}: {script} {next(reasons, 'is not in the folder of --workdir')}")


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


def _is_within(path: str, outer: str) -> bool:
    return f"{path}/".startswith(f"{outer.rstrip('/')}/")
