"""Runs the `steadystep` command in a fork of a process that has already imported it, which saves seconds each time."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_IMPORTED = ["pytest", "steadystep_operator.cli.main", "steadystep_operator.kube.runtime.service"]


class ForkedCommand:
    """A real process, with as much of `subprocess.Popen` as tests need. Its output is added to `log`."""

    def __init__(self, arguments: Sequence[object], log: Path, env: Mapping[str, str]) -> None:
        log.touch()
        _CONTEXT.set_forkserver_preload(_IMPORTED)
        self._process = _CONTEXT.Process(target=_run, args=(list(map(str, arguments)), log, dict(env)), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, seconds: float = 60) -> int | None:
        self._process.join(seconds)
        return self.poll()

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _run(arguments: list[str], log: Path, env: dict[str, str]) -> None:
    from steadystep_operator.cli.main import main

    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["steadystep", *arguments]
    main()
