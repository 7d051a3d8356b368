"""A Recreate job on this machine: its replicas are plain processes, which start together and fail together."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence

from steadystep.contract import env
from steadystep.contract.settings import SettingError
from steadystep_operator.api.trainingjob import TrainingJobSpec
from steadystep_operator.local.replica_env import LOOPBACK, ReplicaEnv

Gang = list[asyncio.subprocess.Process]

_GRACE_SECONDS = 40  # torchrun gives its workers 30


async def run_gang(
    spec: TrainingJobSpec, variables: ReplicaEnv, gpus: Sequence[str], say: Callable[[str], None]
) -> int:
    """Returns the exit code."""
    gang, stops = Gang(), list[signal.Signals]()

    def stop(number: signal.Signals) -> None:
        _signal(gang, signal.SIGKILL if stops else signal.SIGTERM)
        stops.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    for retry in range(spec.backoff_limit + 1):
        if retry:
            say(f"A replica failed; retry {retry} of {spec.backoff_limit}")
        try:
            await _start(gang, spec, variables, gpus)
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
        command = [env.expand(word, own) for word in spec.trainer_container().argv]
        try:
            gang.append(
                await asyncio.create_subprocess_exec(
                    *command, env=own, stdin=subprocess.DEVNULL, start_new_session=True
                )
            )
        except (OSError, ValueError) as error:
            raise SettingError("spec.template.spec.containers", f"the command cannot be started: {error}") from None


async def _first_failure(gang: Gang) -> int:
    for ending in asyncio.as_completed([process.wait() for process in gang]):
        if code := await ending:
            return code
    return 0


async def _end(gang: Gang) -> None:
    _signal(gang, signal.SIGTERM)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(process.wait() for process in gang)), _GRACE_SECONDS)
    _signal(gang, signal.SIGKILL)
    gang.clear()


def _signal(gang: Gang, number: signal.Signals) -> None:
    for process in gang:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
