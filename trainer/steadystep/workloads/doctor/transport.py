"""A probe's workers, and what NCCL says of the way that it connects them.

They are processes of their own, so that a collective that hangs or crashes can still be reported.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from steadystep.contract import env
from steadystep.contract.doctor import MODULE, Facts, Finding, heard_in, tell
from steadystep.workloads.doctor.host import rdma_obstacle
from steadystep.workloads.doctor.peer import listen

STORE_FD = "STEADYSTEP_INTERNAL_STORE_FD"
ANSWER = "answer: "  # NCCL and its plugins write to a worker's output too

_SUM_SECONDS = 60
_HUNG = f"a sum over all workers did not end in {_SUM_SECONDS} s"
# Such as "Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA" or "Channel 00 : 0[0] -> 1[1] via SHM/CE/CE".
_CHANNEL = re.compile(r"NCCL INFO Channel \d+\S* : .* -> .* via (.+)")
_WARNING = re.compile(r"NCCL WARN (.+)")
_MEND = {
    "nccl": "If NCCL chose an interface that the workers do not share, set NCCL_SOCKET_IFNAME, and NCCL_IB_HCA for "
    "RDMA. If it passes with NCCL_IB_DISABLE=1, the fault is in the RDMA set-up: see docs/gpus.md.",
    "gloo": "If gloo chose an interface that the workers do not share, set GLOO_SOCKET_IFNAME. If only large messages "
    "are lost, check the network's MTU.",
}


class Workers:
    """One for each GPU. Each answers with a line of JSON: first its backend, then its bandwidth or its error."""

    def __init__(self, side: int, count: int, host: str, seconds: int) -> None:
        self._logs = tempfile.TemporaryDirectory()
        self._processes: list[subprocess.Popen[str]] = []
        with listen(host) as store:
            self.store_port: int = store.getsockname()[1]
            for local_rank in range(count):
                variables = {
                    **({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if host == "127.0.0.1" else {}),
                    "TORCH_CPP_LOG_LEVEL": "ERROR",
                    **os.environ,
                    **env.rank_env(2, count, side, local_rank),
                    **env.gpu_sharing_env(os.environ),
                    STORE_FD: str(store.fileno()),
                    "NCCL_DEBUG": "INFO",
                    "NCCL_DEBUG_SUBSYS": "INIT",
                    "NCCL_DEBUG_FILE": f"{self._logs.name}/{local_rank}",
                }
                command = [sys.executable, "-P", "-m", MODULE, f"--seconds={seconds}", "worker"]
                pipe, inherited = subprocess.PIPE, [store.fileno()]
                self._processes.append(
                    subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True, pass_fds=inherited)
                )

    def check_devices(self) -> str | None:
        """Passes the workers' findings on. Returns the backend that they can use, if they can use any."""
        backends = set(map(_backend_of, self._processes))
        return backends.pop() if len(backends) == 1 else None

    def check_transport(self, backend: str, store_host: str, store_port: int) -> Finding:
        for process in self._processes:
            with contextlib.suppress(OSError):
                print(json.dumps([backend, store_host, store_port]), file=process.stdin, flush=True)
        deadline = time.monotonic() + _SUM_SECONDS
        outcomes = [_outcome_of(process, deadline) for process in self._processes]
        log = "".join(file.read_text(errors="replace") for file in sorted(Path(self._logs.name).iterdir()))
        errors = sorted((one for one in outcomes if isinstance(one, str)), key=lambda error: error == _HUNG)
        return describe_transport(backend, errors[0] if errors else outcomes[0], log)

    def close(self) -> None:
        for process in self._processes:
            with contextlib.suppress(OSError), process:
                process.kill()
        self._logs.cleanup()


def describe_transport(backend: str, outcome: float | str, log: str) -> Finding:
    """`outcome` is the bandwidth in bytes a second, or what went wrong. `log` is NCCL's, with NCCL_DEBUG=INFO."""
    transports = sorted(set(map(_transport, _CHANNEL.findall(log))))
    name = f"NCCL over {' and '.join(transports) or 'a transport that it did not name'}"
    name = "gloo over TCP" if backend == "gloo" else name
    settings = sorted(
        f"{key}={value}" for key, value in os.environ.items() if key.startswith(("NCCL_", "GLOO_", "FI_"))
    )
    facts: Facts = {"backend": backend, "transports": transports, "env": settings}
    if isinstance(outcome, str):
        facts["warnings"] = warnings = [text[:300] for text in dict.fromkeys(_WARNING.findall(log))][:5]
        message = f"{name}: {outcome}" + (f". NCCL says: {warnings[0]}" if warnings else "")
        return Finding(check="transport", status="failed", message=message, advice=_MEND[backend], facts=facts)
    facts["busGBps"] = round(outcome / 1e9, 3)
    message = f"{name}, {outcome / 1e9:.2f} GB/s of bus bandwidth"
    if env.shares_gpus(os.environ):
        message += "; the workers share a GPU, so this is no measure of a real job"
    elif "NET/Socket" in transports:
        advice = f"That is plain TCP, which is slow for a large model. {rdma_obstacle()} See docs/gpus.md."
        return Finding(check="transport", status="warning", message=message, advice=advice, facts=facts)
    return Finding(check="transport", status="ok", message=message, facts=facts)


def _transport(text: str) -> str:
    """Its kind, without the number of the adapter and the details that differ from channel to channel."""
    return "/".join(text.strip().split("/")[:2]) + ("/GDRDMA" if "/GDRDMA" in text else "")


def _backend_of(process: subprocess.Popen[str]) -> str | None:
    for line in process.stdout or ():
        if finding := heard_in(line):
            tell(finding)
        elif ANSWER in line:
            backend: str | None = json.loads(line.partition(ANSWER)[2])
            return backend
    message = f"a worker ended with code {process.wait()} as it loaded torch and tried its device"
    advice = "Its output says why. Check that torch is installed whole, and that there is memory for it."
    tell(Finding(check="device", status="failed", message=message, advice=advice))
    return None


def _outcome_of(process: subprocess.Popen[str], deadline: float) -> float | str:
    try:
        code = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return _HUNG
    answers = (json.loads(line.partition(ANSWER)[2]) for line in process.stdout or () if ANSWER in line)
    return next(answers, f"a worker ended with code {code} during a sum over all workers")
