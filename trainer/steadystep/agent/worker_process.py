"""One run of the user's command, and how it ended."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from steadystep.agent.hang_detection import HangDetector
from steadystep.agent.output_relay import OutputRelay
from steadystep.contract import env
from steadystep.contract.expansion import expand_command
from steadystep.contract.messages import MAX_OUTPUT, MAX_TEXT, Exit, Report
from steadystep.contract.timeouts import Timeouts
from steadystep.store import rename

_TRACEBACK = "Traceback (most recent call last):"
_DRAIN_SECONDS = 1.0


def worker_env(own: Mapping[str, str], local_rank: int, workers: int, agent: str) -> dict[str, str]:
    private = (env.TOKEN, env.LISTEN_FD, env.LIFELINE_FD, env.REPORT_FILE)
    return {
        "OMP_NUM_THREADS": "1",  # or each process would start a thread for every core of the node
        "PYTHONUNBUFFERED": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # or each lost peer would put C++ stack traces into the survivors' logs
        **{name: value for name, value in own.items() if name not in private},
        **env.rank_env(int(own[env.NUM_NODES]), workers, int(own.get(env.NODE_RANK, "0")), local_rank),
        **env.gpu_sharing_env(own),
        env.AGENT: agent,
    }


class WorkerProcess:
    def __init__(self, timeouts: Timeouts, keep: Callable[[bytes], None]) -> None:
        """`keep` gets the lines that it prints."""
        self.report = Report()
        self.connection: asyncio.StreamWriter | None = None
        self.hung_up = asyncio.Event()
        self.script_pid: int | None = None  # differs from the process's own under a shell
        self.hang_detector = HangDetector(timeouts)
        self._process: asyncio.subprocess.Process | None = None
        self.was_told_to_stop = False
        self._reaped = False  # its id may then be given to another process
        self._keep, self._relays = keep, list[OutputRelay]()
        self._tails, self._tails_lock = dict.fromkeys(("stdout", "stderr", "both"), b""), threading.Lock()

    @property
    def last_lines(self) -> str:
        text = self._tail("both")
        end = text[-MAX_OUTPUT:]
        return end if end == text else end.partition("\n")[2] or end

    async def run(self, command: Sequence[str], variables: Mapping[str, str]) -> Exit:
        out = OutputRelay(sys.stdout.fileno(), lambda lines: self._note("stdout", lines))
        err = OutputRelay(sys.stderr.fileno(), lambda lines: self._note("stderr", lines))
        self._relays = [out, err]
        try:
            arguments = expand_command(command, variables)
            self._process = await asyncio.create_subprocess_exec(
                *arguments,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=out.write_end,
                stderr=err.write_end,
                process_group=0,
            )
        except (OSError, ValueError) as error:
            message = f"The command {command[0][:200]!r} cannot be started: {error}"
            return Exit(code=127, message=message[:MAX_TEXT], permanent=True)
        finally:
            for relay in self._relays:
                os.close(relay.write_end)
        self.script_pid = self.script_pid or self._process.pid
        code = await self._process.wait()
        self.signal(signal.SIGKILL)  # whatever it left behind may hold a GPU
        self._reaped = True
        for relay in self._relays:
            relay.finish()
        if self.connection:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.hung_up.wait(), _DRAIN_SECONDS)
        await self.drain(_DRAIN_SECONDS)
        if code == 0 and self.report.phase == "finished" and self.report.renames_on_success:
            return await asyncio.to_thread(self._complete)  # a store may be slow to answer
        return self._ending(code)

    async def drain(self, seconds: float) -> None:
        """Until all that it has printed is passed on."""
        await asyncio.to_thread(self._await_relays, seconds)

    def signal(self, number: signal.Signals) -> None:
        if self._process and not self._reaped:
            self.was_told_to_stop = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def has_hung(self) -> bool:
        """Call once a heartbeat."""
        should_report = self.connection is not None and not self.hung_up.is_set()
        return self.hang_detector.has_hung(self.script_pid, should_report=should_report)

    def _ending(self, code: int) -> Exit:
        if self.report.exit and code:
            return self.report.exit
        if self.report.phase == "left":
            return Exit(code=0)  # it has handed everything over, so how it ended no longer matters
        if code < 0:
            return Exit(code=code, message=f"The script was ended by signal {-code} ({signal.strsignal(-code)}).")
        if code > 0:
            tail = self._tail("stderr").strip() or self._tail("stdout").strip()
            tail = tail[max(0, tail.find(_TRACEBACK)) :]
            return Exit(code=code, message=f"The script exited with code {code}.\n{tail[-(MAX_TEXT - 100) :]}".strip())
        if self.report.phase == "finished":
            return Exit(code=0)
        if self.report.phase == "starting":
            return Exit(code=1, message="The script ended without iterating over steadystep.Run.train.", permanent=True)
        return Exit(code=1, message="The script exited with code 0 in the middle of training.")

    def _complete(self) -> Exit:
        """A script that left its loop early has prepared this, but only its parent can be sure of its exit code."""
        try:
            for source, destination in self.report.renames_on_success:
                rename(source, destination)
        except OSError as error:
            return Exit(code=1, message=f"The run could not be marked as complete: {error}"[:MAX_TEXT])
        return Exit(code=0)

    def _note(self, stream: str, lines: bytes) -> None:
        with self._tails_lock:
            for name in (stream, "both"):
                self._tails[name] = (self._tails[name] + lines)[-2 * MAX_TEXT :]
        self._keep(lines)

    def _tail(self, stream: str) -> str:
        return self._tails[stream].decode(errors="replace")

    def _await_relays(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for relay in self._relays:
            relay.thread.join(deadline - time.monotonic())
