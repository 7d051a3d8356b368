"""`make test-versions`: the core tests at each end of the declared ranges. Other arguments go to pytest."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from versions.core import CORE_TESTS
from versions.declared import PACKAGES, ROOT, newest, oldest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steadystep/versions"
SHOW_VERSIONS = """
import importlib.metadata, platform, sys
print("Python", platform.python_version(), *(f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:]))
"""


def install(environment, conda):
    """Returns its Python."""
    folder = CACHE / f"{environment.name}-python{environment.python}"
    python = folder / "bin/python"
    if not (folder / "bin/pip").exists():
        channel = ("--override-channels", "--channel", "conda-forge")
        create = [conda, "create", "--yes", "--quiet", "--prefix", folder, *channel]
        subprocess.run([*create, f"python={environment.python}", "pip"], check=True)
    pins = [f"{name}=={version}" for name, version in environment.pins.items()]
    unpinned = [name for name in PACKAGES if name not in environment.pins]
    if environment.pins.get("numpy", "").startswith("1."):
        pins.append("pyarrow<25")  # the newest needs NumPy 2, and does not declare that
    pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--root-user-action=ignore", "--upgrade"]
    subprocess.run([*pip, *pins, *unpinned, "--editable", f"{ROOT}[test]"], check=True)
    return python


def run_tests(python, arguments):
    """Returns whether they passed, and a line that says on what."""
    # A job's command is `python`. With CI set, a test that lacks something fails.
    env = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "CI": "true"}
    versions = subprocess.check_output([python, "-c", SHOW_VERSIONS, *PACKAGES], text=True).strip()
    started = time.monotonic()
    command = [python, "-m", "pytest", "-n", "2", *CORE_TESTS, *arguments]
    passed = subprocess.run(command, cwd=ROOT, env=env).returncode == 0
    return passed, f"{'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s on {versions}"


def main():
    environments = {one.name: one for one in (oldest(), newest())}
    parser = argparse.ArgumentParser(prog="versions", description=__doc__, allow_abbrev=False)
    parser.add_argument("--conda", required=True, help="micromamba, mamba or conda, which fetches each Python")
    parser.add_argument("--only", choices=environments)
    options, for_pytest = parser.parse_known_args()
    if not options.conda:
        parser.error("to fetch each Python, install micromamba (https://mamba.readthedocs.io)")
    results = {}
    for name in [options.only] if options.only else environments:
        try:
            results[name] = run_tests(install(environments[name], options.conda), for_pytest)
        except subprocess.CalledProcessError:
            results[name] = False, "FAILED to install"
    print(*(f"{name}: {line}" for name, (_, line) in results.items()), sep="\n")
    return 0 if all(passed for passed, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
