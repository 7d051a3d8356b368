"""A Recreate job on this machine: its replicas are plain processes, which start together and fail together."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence

from steadystep.contract import env
from steadystep.contract.expansion import expand
from steadystep.contract.settings import SettingError
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.local.replica_env import LOOPBACK, ReplicaEnv

Gang = list[asyncio.subprocess.Process]

_GRACE_SECONDS = 40  # torchrun gives its workers 30
_POLL_SECONDS = 0.05


async def run_gang(
    spec: TrainingJobSpec, variables: ReplicaEnv, gpus: Sequence[str], say: Callable[[str], None]
) -> int:
    """Returns the exit code."""
    gang, stops = Gang(), list[signal.Signals]()

    def stop(number: signal.Signals) -> None:
        if not stops:
            _signal(gang, signal.SIGTERM)
        elif number == signal.SIGINT:  # `timeout` and a terminal that closes send their one signal twice
            _signal(gang, signal.SIGKILL)
        stops.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    for retry in range(spec.backoff_limit + 1):
        if retry:
            say(f"A replica failed; retry {retry} of {spec.backoff_limit}")
        try:
            await _start(gang, spec, variables, gpus)
            if stops:  # it came while they were being started
                _signal(gang, signal.SIGTERM)
            code = await _first_failure(gang)
        finally:
            await _end(gang)
        if stops:
            return 128 + stops[0]
        if not code:
            say("Succeeded.")
            return 0
    say(f"Failed: a replica exited with code {code}.")
    return 1


async def _start(gang: Gang, spec: TrainingJobSpec, variables: ReplicaEnv, gpus: Sequence[str]) -> None:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    for rank in range(spec.replicas):
        plumbing = {
            **env.torchrun_env(spec.replicas, spec.workers_per_replica, rank, LOOPBACK, port),
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
            "CUDA_VISIBLE_DEVICES": ",".join(gpus[rank * spec.gpus_per_replica :][: spec.gpus_per_replica]),
        }
        own = variables.of(spec.replicas, rank, plumbing)
        command = [expand(word, own) for word in spec.trainer_container().argv]
        try:
            gang.append(
                await asyncio.create_subprocess_exec(
                    *command, env=own, stdin=subprocess.DEVNULL, start_new_session=True
                )
            )
        except (OSError, ValueError) as error:
            raise SettingError("spec.template.spec.containers", f"the command cannot be started: {error}") from None


async def _first_failure(gang: Gang) -> int:
    """A replica that is done leaves the gang: by the end, its group's number might be another's."""
    running = {asyncio.ensure_future(process.wait()): process for process in gang}
    while running:
        ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for process in map(running.pop, ended):
            if process.returncode:
                return process.returncode
            await _end([process])
            gang.remove(process)
    return 0


async def _end(gang: Gang) -> None:
    """With all that its replicas have started, which may still be saving, or would train beside the next try."""
    deadline, left = time.monotonic() + _GRACE_SECONDS, _signal(gang, signal.SIGTERM)
    while left and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        left = _signal(left, 0)
    _signal(left, signal.SIGKILL)
    await asyncio.gather(*(process.wait() for process in gang))
    gang.clear()


def _signal(gang: Gang, number: int) -> Gang:
    """Returns the replicas of which any process is left."""
    reached = []
    for process in gang:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
            reached.append(process)
    return reached
