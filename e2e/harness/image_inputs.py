"""What the Dockerfile would otherwise download, fetched with this machine's own apt and pip settings."""

import hashlib
import platform
import re
import shutil
import sys
import tomllib
from pathlib import Path

from e2e.harness.locations import CACHE, REPOSITORY
from e2e.harness.programs import HarnessError, run


def base_packages() -> list[str]:
    """All that the Dockerfile would ask apt for."""
    lists = re.findall(r'(?:TRAINER_PACKAGES|\|\| missing)="([^"$]+)"', (REPOSITORY / "Dockerfile").read_text())
    return " ".join(lists).split()


def bootstrap_base(archive: Path) -> None:
    """A root file system with Python, from the distribution that this machine runs."""
    system = platform.freedesktop_os_release()
    codename = system.get("VERSION_CODENAME", "")
    sources = run(
        *("apt-get", "indextargets", "--format", "deb $(REPO_URI) $(RELEASE) $(COMPONENT)"),
        *("Created-By: Packages", f"Origin: {system['ID'].capitalize()}", f"Codename: {codename}"),
    )
    if not sources:
        raise HarnessError(f"apt lists no packages for {system['PRETTY_NAME']}: run `apt-get update`")
    transport = re.findall(r"^Acquire::\S*(?:Proxy|Check-|CaInfo).*", run("apt-config", "dump"), re.MULTILINE)
    run(
        *("mmdebstrap", "--variant=apt", f"--include={','.join(base_packages())}"),
        *(f"--aptopt={option}" for option in transport),
        *(codename, str(archive), *sorted(set(sources.splitlines()))),
    )


def wheelhouse(python_version: str) -> Path:
    """A folder with every wheel that the two images install."""
    pyproject = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    extras = pyproject["project"]["optional-dependencies"]
    wanted = [
        *pyproject["build-system"]["requires"],
        *pyproject["project"]["dependencies"],
        *extras["operator"],
        *extras["trainer"],
        *extras["corpora"],
        *extras["transformers"],
    ]
    constraints = REPOSITORY / "constraints.txt"
    key = hashlib.sha256(repr((python_version, wanted, constraints.read_text())).encode()).hexdigest()[:16]
    folder = CACHE / "wheels" / key
    if not folder.exists():
        shutil.rmtree(folder.parent, ignore_errors=True)
        partial = folder.with_suffix(".partial")
        run(
            *(sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--python-version={python_version}"),
            *(f"--dest={partial}", f"--constraint={constraints}", *wanted),
        )
        partial.rename(folder)
    return folder
