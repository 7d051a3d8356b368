"""`python unpack.py DIGEST FOLDER REPORT`, in a pod: unpacks the parts beside it, and installs their requirements.

It is shipped with those parts, and runs in the job's image. That may have no Steadystep, and a Python as old as 3.8.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import os
import signal
import site
import subprocess
import sys
import tarfile
import venv
import zlib
from importlib import metadata
from pathlib import Path

CODE = "code"
STARTUP = "startup"  # for the trainer's PYTHONPATH
REQUIREMENTS = "requirements.txt"
PART = "part-"
_WORDS_KEPT = 1400  # with the line before them, within what a job's status keeps of a failure

# PYTHONPATH alone would not follow the packages' .pth files, and would take the place of the image's own.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, site, sys
place = sys.path.index({startup!r}) + 1
sys.path[place:place] = [{packages!r}, *{inherited!r}]
site.addsitedir({packages!r})
hidden = importlib.machinery.PathFinder.find_spec(__name__, sys.path[place:])
if hidden:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""


class _Failure(Exception):
    """Its text goes into the job's status."""


def main(digest: str, folder: Path, report: Path) -> None:
    # A container's first process would otherwise ignore it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _unpack(Path(__file__).parent, digest, folder)
        if (folder / CODE / REQUIREMENTS).is_file():
            _install(folder)
    except _Failure as failure:
        report.write_text(str(failure), "utf-8")
        sys.exit(str(failure))


def _unpack(parts: Path, digest: str, folder: Path) -> None:
    try:
        archive = gzip.decompress(b"".join(part.read_bytes() for part in sorted(parts.glob(f"{PART}*"))))
    except (OSError, EOFError, zlib.error):
        archive = b""
    if hashlib.sha256(archive).hexdigest() != digest:
        raise _Failure(f"The job's ConfigMaps do not hold the code that was submitted, whose SHA-256 is {digest}.")
    with tarfile.open(fileobj=io.BytesIO(archive), encoding="utf-8") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder / CODE)


def _install(folder: Path) -> None:
    """Into a virtual environment that sees the image's packages, so that pip fetches only what those lack."""
    home, scratch = folder / "packages", folder / "tmp"
    venv.create(home, symlinks=True, clear=True)
    scratch.mkdir(exist_ok=True)
    (packages,) = home.glob("lib/python*/site-packages")
    inherited = [one for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one]
    of_image = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    view = packages / "steadystep-image.pth"
    view.write_text("".join(f"import site; site.addsitedir({one!r})\n" for one in of_image))

    # With Steadystep among them, pip refuses requirements that would break the agent.
    own = [f"steadystep=={one.version}" for one in metadata.distributions(name="steadystep")][:1]
    options = ["--no-input", "--no-cache-dir", "--disable-pip-version-check", "--no-warn-script-location"]
    pip = subprocess.run(
        [str(home / "bin/python"), "-m", "pip", "install", *options, "--requirement", REQUIREMENTS, *own],
        cwd=folder / CODE,
        env={**os.environ, "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    if pip.returncode:
        sys.stderr.write(pip.stderr)
        raise _Failure(f"{REQUIREMENTS} could not be installed. pip said:\n{_last_lines(pip.stderr.strip())}")
    sys.stderr.write(pip.stderr)
    view.unlink()
    (folder / STARTUP).mkdir(exist_ok=True)
    text = _SITECUSTOMIZE.format(startup=str(folder / STARTUP), packages=str(packages), inherited=inherited)
    (folder / STARTUP / "sitecustomize.py").write_text(text)


def _last_lines(text: str) -> str:
    end = text[-_WORDS_KEPT:]
    return end if end == text else end.partition("\n")[2] or end


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
