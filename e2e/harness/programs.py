"""Runs other programs, and waits for conditions."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from e2e.harness.locations import TOOLS

T = TypeVar("T")

_FROM_APT = {
    "buildah": "buildah",
    "busybox": "busybox-static",
    "containerd": "containerd",
    "ctr": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "nsenter": "util-linux",
    "openssl": "openssl",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}


class HarnessError(Exception):
    """A failure whose message says all there is to say."""


def prefer_fetched_tools() -> None:
    os.environ["PATH"] = f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}"


def require(*programs: str) -> None:
    missing = {program for program in programs if not shutil.which(program)}
    if not missing:
        return
    packages = sorted({_FROM_APT[program] for program in missing & _FROM_APT.keys()})
    remedies = [f"`apt-get install {' '.join(packages)}`"] if packages else []
    if missing - _FROM_APT.keys():
        remedies.append("`make tools`")
    raise HarnessError(f"missing {', '.join(sorted(missing))}: run {' and '.join(remedies)}")


def run(*command: str | Path, stdin: str = "", timeout: float = 1800) -> str:
    """The command's output."""
    words = [str(word) for word in command]
    result = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=timeout)
    if result.returncode:
        raise HarnessError(f"`{shlex.join(words)}` exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def succeeds(*command: str | Path) -> bool:
    try:
        run(*command)
    except HarnessError:
        return False
    return True


def spawn(log: Path, *command: str | Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as output:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def wait_for(what: str, probe: Callable[[], T | None], timeout: float = 240, interval: float = 0.3) -> T:
    """The probe's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise HarnessError(f"waited {timeout:.0f} s in vain for {what}")
        time.sleep(interval)
    return result
