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
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steadystep.contract import env
from steadystep.contract.settings import JobSettings
from steadystep_operator.api.trainingjob import TrainingJobSpec
from steadystep_operator.coordination.agent_link import Endpoint
from steadystep_operator.coordination.coordinator import Replica

_LOOPBACK = "127.0.0.1"
_LINE_BYTES = 65536


@dataclass
class LocalReplica:
    name: str
    endpoint: Endpoint
    process: asyncio.subprocess.Process
    gpus: Sequence[str]
    lifeline: int | None  # closing it ends the agent and its workers, as the death of this process would
    started: float = field(default_factory=time.time)
    removed: bool = False
    accounted: bool = False  # its ending has been counted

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
        output: Path,
        gpus: Sequence[str],
        most_replicas: int,
        show_line: Callable[[str], None] | None,
    ) -> None:
        """With no `gpus`, workers use the CPU. With no `show_line`, they write straight to this process's output."""
        self._spec, self._output, self._gpus, self._show_line = spec, output.absolute(), gpus, show_line
        cores_each = (os.cpu_count() or 1) // (most_replicas * spec.workers_per_replica)
        # The thread count changes the bits, also of what a script computes before it makes its Run.
        self._threads = 1 if spec.experiment().bitwise else max(1, cores_each)
        self._settings = JobSettings(
            job_id=uuid.uuid4().hex,
            experiment=spec.experiment(),
            checkpoint=spec.checkpoint_policy(),
            balance=spec.batch.balance,
        )
        self._numbers = itertools.count()
        self._watchers: set[asyncio.Task[None]] = set()

    async def start(
        self, running: Sequence[LocalReplica], size: int, place: int, on_exit: Callable[[], None]
    ) -> LocalReplica | None:
        """None while too few GPUs are free."""
        free = [gpu for gpu in self._gpus if not any(gpu in replica.gpus for replica in running)]
        gpus = free[: self._spec.gpus_per_replica]
        if self._gpus and len(gpus) < self._spec.gpus_per_replica:
            return None
        name, token = f"replica-{next(self._numbers)}", secrets.token_hex(16)
        lifeline_end, lifeline = os.pipe()
        with socket.create_server((_LOOPBACK, 0)) as listener, os.fdopen(lifeline_end, "rb"):
            plumbing = {
                env.MEMBER: name,
                env.TOKEN: token,
                env.LISTEN_FD: str(listener.fileno()),
                env.LIFELINE_FD: str(lifeline_end),
                "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            }
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "steadystep.agent", "--", *self._spec.trainer_container().argv),
                env=self._env(size, place) | plumbing,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if self._show_line else None,
                stderr=subprocess.STDOUT if self._show_line else None,
                pass_fds=(listener.fileno(), lifeline_end),
                start_new_session=True,  # Ctrl-C is for this process, which then stops the job in good order
            )
            replica = LocalReplica(name, Endpoint(_LOOPBACK, token, listener.getsockname()[1]), process, gpus, lifeline)
        watcher = asyncio.create_task(self._watch(process, on_exit))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return replica

    async def wait_for_all(self) -> None:
        await asyncio.gather(*self._watchers)

    def _env(self, size: int, node_rank: int) -> dict[str, str]:
        variables = {
            "OMP_NUM_THREADS": str(self._threads),
            **os.environ,
            # `python` is the one that has steadystep, whether or not its environment is activated.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
            **env.plan_env(self._settings.experiment, size, self._spec.workers_per_replica, node_rank),
            env.OUTPUT_DIR: str(self._output),
            env.SETTINGS: self._settings.model_dump_json(),
            env.HOST: _LOOPBACK,
            env.NODE_RANK: str(node_rank),
        }
        for variable in self._spec.trainer_container().env:
            if variable.value_from is None:
                variables[variable.name] = env.expand(variable.value or "", variables)
        return variables

    async def _watch(self, process: asyncio.subprocess.Process, on_exit: Callable[[], None]) -> None:
        if process.stdout and self._show_line:
            rest = b""
            while chunk := await process.stdout.read(_LINE_BYTES):
                *lines, rest = (rest + chunk).split(b"\n")
                if len(rest) > _LINE_BYTES:
                    lines, rest = [*lines, rest], b""
                for line in lines:
                    self._show_line(line.decode(errors="replace"))
            if rest:
                self._show_line(rest.decode(errors="replace"))
        await process.wait()
        on_exit()
