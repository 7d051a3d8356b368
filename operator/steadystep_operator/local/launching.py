"""Starts a replica as an agent process, with the env that its pod would have."""

import asyncio
import contextlib
import itertools
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from steadystep.contract import env
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.coordination.agent_connection import Endpoint
from steadystep_operator.coordination.coordinator import Replica
from steadystep_operator.local.gpus import least_used
from steadystep_operator.local.replica_env import LOOPBACK, ReplicaEnv

_LINE_BYTES = 65536
_PIPE_BYTES = 2**20  # the most that a pipe holds


class OutputRelay:
    """Hands a replica's output on, a line at a time."""

    def __init__(self, descriptor: int, show_line: Callable[[bytes], None]) -> None:
        self._descriptor, self._show_line = descriptor, show_line
        self._rest = b""
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def close(self) -> None:
        """Does not wait for the pipe's end, which a daemon that the script started may hold off for ever."""
        self._read()
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)
        if self._rest:
            self._show_line(self._rest)

    def _read(self) -> None:
        try:
            chunk = os.read(self._descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(self._descriptor)
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            self._show_line(line + b"\n")
        if len(self._rest) > _LINE_BYTES:
            self._show_line(self._rest)
            self._rest = b""


@dataclass
class LocalReplica:
    name: str
    endpoint: Endpoint
    process: asyncio.subprocess.Process
    gpus: Sequence[str]
    lifeline: int | None  # closing it ends the agent and its workers, as the death of this process would
    started: float = field(default_factory=time.time)
    removed: bool = False
    accounted: bool = False  # its exit has been counted

    @property
    def ended(self) -> bool:
        return self.process.returncode is not None

    def as_replica(self) -> Replica:
        return Replica(self.name, self.endpoint, wanted=not self.removed, ended=self.ended)

    def remove(self) -> None:
        self.removed = True
        if self.lifeline is not None:
            os.close(self.lifeline)
            self.lifeline = None
            asyncio.get_running_loop().call_later(5, self._kill)  # an agent that is frozen notices nothing

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class Launcher:
    def __init__(
        self,
        spec: TrainingJobSpec,
        variables: ReplicaEnv,
        gpus: Sequence[str],
        show_line: Callable[[bytes], None] | None,
    ) -> None:
        """With no `gpus`, workers use the CPU. With no `show_line`, they write straight to this process's output."""
        self._spec, self._variables, self._gpus, self._show_line = spec, variables, gpus, show_line
        self._numbers = itertools.count()
        self._watchers: set[asyncio.Task[None]] = set()

    async def start(
        self, running: Sequence[LocalReplica], size: int, place: int, on_exit: Callable[[], None]
    ) -> LocalReplica | None:
        """None while too few GPUs are free."""
        in_use = [gpu for replica in running for gpu in replica.gpus]
        gpus = least_used(self._gpus, in_use, self._spec.gpus_per_replica)
        if any(gpu in in_use for gpu in gpus) and not env.shares_gpus(os.environ):
            return None
        name, token = f"replica-{next(self._numbers)}", secrets.token_hex(16)
        lifeline_end, lifeline = os.pipe()
        output, output_end = os.pipe()
        with (
            socket.create_server((LOOPBACK, 0)) as listener,
            os.fdopen(lifeline_end, "rb"),
            os.fdopen(output_end, "wb"),
        ):
            plumbing = {
                env.MEMBER: name,
                env.TOKEN: token,
                env.LISTEN_FD: str(listener.fileno()),
                env.LIFELINE_FD: str(lifeline_end),
                env.HOST: LOOPBACK,
                env.NODE_RANK: str(place),
            }
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "steadystep.agent", "--", *self._spec.trainer_container().argv),
                env=self._variables.of(size, place, plumbing) | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)},
                stdin=subprocess.DEVNULL,
                stdout=output_end if self._show_line else None,
                stderr=subprocess.STDOUT if os.path.sameopenfile(1, 2) else None,
                pass_fds=(listener.fileno(), lifeline_end),
                start_new_session=True,  # Ctrl-C is for this process, which then stops the job in good order
            )
            replica = LocalReplica(name, Endpoint(LOOPBACK, token, listener.getsockname()[1]), process, gpus, lifeline)
        watcher = asyncio.create_task(self._watch(process, output, on_exit))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return replica

    async def wait_for_all(self) -> None:
        await asyncio.gather(*self._watchers)

    async def _watch(self, process: asyncio.subprocess.Process, output: int, on_exit: Callable[[], None]) -> None:
        with contextlib.closing(OutputRelay(output, self._show_line or (lambda _: None))):
            await process.wait()
        on_exit()
