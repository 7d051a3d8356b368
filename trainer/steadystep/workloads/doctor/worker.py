"""One of a probe's workers: it tries its device, and then times a sum over all workers with plain torch."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version

import torch
import torch.distributed as dist

from steadystep.contract import env
from steadystep.contract.doctor import Facts, Finding, tell
from steadystep.training.base.cuda import driver_cuda, missing_gpu
from steadystep.workloads.doctor.transport import ANSWER, STORE_FD

_BYTES = {"nccl": 128 * 2**20, "gloo": 8 * 2**20}
_ROUNDS = 5


def run_worker() -> None:
    index = int(os.environ["LOCAL_RANK"])
    if index == 0:
        for finding in _describe_software():
            tell(finding)
    tell(device := _try_device(index))
    _answer({"ok": "nccl", "warning": "gloo"}.get(device.status))
    if line := sys.stdin.readline():
        try:
            _answer(_bus_bandwidth(*json.loads(line)))
        except RuntimeError as error:
            _answer(" ".join(str(error).split())[:500])
    os._exit(0)  # NCCL's own farewell could wait for a peer


def _answer(value: object) -> None:
    print(ANSWER + json.dumps(value), flush=True)


def _describe_software() -> Iterator[Finding]:
    cuda, python, ours = torch.version.cuda, platform.python_version(), version("steadystep")
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    build = f"CUDA {cuda} and NCCL {nccl}" if cuda else f"ROCm {torch.version.hip}" if torch.version.hip else "the CPU"
    yield Finding(
        check="torch",
        status="ok",
        message=f"{torch.__version__} for {build}, with Python {python} and steadystep {ours}",
        facts={"torch": str(torch.__version__), "cuda": cuda, "nccl": nccl, "python": python, "steadystep": ours},
    )
    if supported := driver_cuda():
        facts: Facts = {"driver": _driver_version(), "cuda": supported}
        message = f"NVIDIA {facts['driver'] or 'driver'}, for CUDA up to {supported}"
        yield Finding(check="driver", status="ok", message=message, facts=facts)
    else:
        yield Finding(check="driver", status="skipped", message="no NVIDIA driver is loaded")


def _driver_version() -> str | None:
    query = ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    with contextlib.suppress(OSError, IndexError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()[0]
    return None


def _try_device(index: int) -> Finding:
    """A warning stands for the CPU."""
    if missing := missing_gpu():
        if os.environ.get(env.NEEDS_GPU):
            return _unusable(f"no GPU was found. {missing.cause}", missing.remedy)
        advice = "Nothing, unless you expected a GPU. " + missing.cause
        return Finding(check="device", status="warning", message="the CPU, so CUDA is not tested", advice=advice)
    if index >= (found := torch.cuda.device_count()):
        message = f"only {found} of {os.environ['LOCAL_WORLD_SIZE']} GPUs were found"
        return _unusable(message, "Look for the others with nvidia-smi, and check CUDA_VISIBLE_DEVICES.")
    card = torch.cuda.get_device_properties(index)
    name, capability = f"{card.name} with {card.total_memory / 2**30:.0f} GiB", f"{card.major}.{card.minor}"
    try:
        torch.cuda.set_device(index)
        square = torch.ones(64, 64, device="cuda")
        (square @ square).sum().item()
    except RuntimeError as error:
        return _unusable(
            f"{name} cannot compute: {str(error).splitlines()[0]}",
            f"Check with nvidia-smi that it is free and sound, and that torch is built for its compute capability, "
            f"{capability}. This one is for {', '.join(torch.cuda.get_arch_list())}.",
        )
    return Finding(check="device", status="ok", message=name, facts={"name": card.name, "capability": capability})


def _unusable(message: str, advice: str) -> Finding:
    return Finding(check="device", status="failed", message=message, advice=advice)


def _bus_bandwidth(backend: str, host: str, port: int) -> float:
    """In bytes a second, as NVIDIA's nccl-tests count it."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    listener = None if rank else int(os.environ[STORE_FD])
    store = dist.TCPStore(host, port, is_master=rank == 0, wait_for_workers=False, master_listen_fd=listener)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    data = torch.empty(_BYTES[backend] // 4, device="cuda" if backend == "nccl" else "cpu")

    def timed_sum() -> float:
        data.fill_(1)
        dist.all_reduce(ready := data.new_ones(1))
        ready.item()  # all start together
        started = time.perf_counter()
        dist.all_reduce(data)
        data[-1].item()  # waits for the device
        seconds = time.perf_counter() - started
        if not data.eq(size).all():
            raise RuntimeError("a sum over all workers came out wrong")
        return seconds

    quickest = min(timed_sum() for _ in range(_ROUNDS))  # the first also connects
    # NCCL may still be sending for a worker that has its result, so none ends before all have theirs.
    store.set(f"done/{rank}", "")
    with contextlib.suppress(RuntimeError):  # the first worker, which serves the store, has seen that and ended
        store.wait([f"done/{other}" for other in range(size)])
    return data.nbytes * 2 * (size - 1) / size / quickest
