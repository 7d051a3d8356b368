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
from steadystep.contract.expansion import expand_command
from steadystep.contract.settings import SettingError
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.coordination.failures import backoff_seconds
from steadystep_operator.local.gpus import least_used
from steadystep_operator.local.job import MAX_RETRY_WAIT_SECONDS
from steadystep_operator.local.replica_env import LOOPBACK, ReplicaEnv

Processes = list[asyncio.subprocess.Process]

_GRACE_SECONDS = 40  # torchrun gives its workers 30
_POLL_SECONDS = 0.05


async def run_together(
    spec: TrainingJobSpec, variables: ReplicaEnv, gpus: Sequence[str], say: Callable[[str], None]
) -> int:
    """Returns the exit code."""
    replicas, stops, stopped = Processes(), list[signal.Signals](), asyncio.Event()

    def stop(number: signal.Signals) -> None:
        if not stops:
            _signal(replicas, signal.SIGTERM)
        elif number == signal.SIGINT:  # `timeout` and a terminal that closes send their one signal twice
            _signal(replicas, signal.SIGKILL)
        stops.append(number)
        stopped.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    for retry in range(spec.backoff_limit + 1):
        if retry:
            say(f"A replica failed; retry {retry} of {spec.backoff_limit}")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), backoff_seconds(retry - 1, MAX_RETRY_WAIT_SECONDS))
                return 128 + stops[0]
        try:
            await _start(replicas, spec, variables, gpus)
            if stops:  # it came while they were being started
                _signal(replicas, signal.SIGTERM)
            code = await _first_failure(replicas)
        finally:
            await _end(replicas)
        if stops:
            return 128 + stops[0]
        if not code:
            say("Succeeded.")
            return 0
    say(f"Failed: a replica exited with code {code}.")
    return 1


async def _start(replicas: Processes, spec: TrainingJobSpec, variables: ReplicaEnv, gpus: Sequence[str]) -> None:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    in_use: list[str] = []
    for rank in range(spec.replicas):
        in_use += (own_gpus := least_used(gpus, in_use, spec.gpus_per_replica))
        plumbing = {
            **env.torchrun_env(spec.replicas, spec.workers_per_replica, rank, LOOPBACK, port),
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
            "CUDA_VISIBLE_DEVICES": ",".join(own_gpus),
            **env.gpu_sharing_env(os.environ),
        }
        own = variables.of(spec.replicas, rank, plumbing)
        try:
            command = expand_command(spec.trainer_container().argv, own)
            replicas.append(
                await asyncio.create_subprocess_exec(
                    *command, env=own, stdin=subprocess.DEVNULL, start_new_session=True
                )
            )
        except (OSError, ValueError) as error:
            raise SettingError("spec.template.spec.containers", f"the command cannot be started: {error}") from None


async def _first_failure(replicas: Processes) -> int:
    """A replica that is done is dropped from the list: by the end, its group's number might be another's."""
    running = {asyncio.ensure_future(process.wait()): process for process in replicas}
    while running:
        ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for process in map(running.pop, ended):
            if process.returncode:
                return process.returncode
            await _end([process])
            replicas.remove(process)
    return 0


async def _end(replicas: Processes) -> None:
    """With all that its replicas have started, which may still be saving, or would train beside the next try."""
    deadline, left = time.monotonic() + _GRACE_SECONDS, _signal(replicas, signal.SIGTERM)
    while left and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        left = _signal(left, 0)
    _signal(left, signal.SIGKILL)
    await asyncio.gather(*(process.wait() for process in replicas))
    replicas.clear()


def _signal(replicas: Processes, number: int) -> Processes:
    """Returns the replicas of which any process is left."""
    reached = []
    for process in replicas:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
            reached.append(process)
    return reached
