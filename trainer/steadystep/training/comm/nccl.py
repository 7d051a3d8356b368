"""NCCL, set up so that a process outlives its peers. torch's defaults are for a job that restarts as a whole."""

import os
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from steadystep.contract.timeouts import Timeouts
from steadystep.training.base import torch_private

# Whatever a launcher has preset. torch reads them as it makes a group, so the script's own groups keep theirs.
_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # abort the communicator, and not the process
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",  # or it would sleep for a minute first
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # or a joiner would find an old group's error in the store, and be killed
}
_ABORTS: list[threading.Event] = []  # each is set once its communicator is gone


def open_backend(store: dist.Store, rank: int, size: int, host: str | None, timeouts: Timeouts) -> Any:
    """It connects at its first operation, which then takes no longer than a rendezvous may."""
    while _ABORTS:
        _ABORTS.pop().wait(timeouts.silence)
    torch.cuda.empty_cache()  # NCCL allocates outside torch's cache
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # all rings and trees now, and none in the middle of a step
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(max(1, round(timeouts.rendezvous))))
    if host == "127.0.0.1":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = torch_private.nccl_options(timedelta(seconds=timeouts.collective))
    options.config.blocking = 0  # a blocking one would wait for ever for a peer that is lost while it connects
    before = {name: os.environ.get(name) for name in _WATCHDOG}
    os.environ.update(_WATCHDOG)
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def check(backend: Any) -> None:
    """Once the watchdog has aborted a communicator, its operations end as if nothing were wrong, with partial sums."""
    if (error := backend.get_error()) != torch_private.ErrorType.SUCCESS:
        raise RuntimeError(f"NCCL has aborted its communicator after a {error.name}")


def abort_in_background(backend: Any) -> None:
    """Ends its kernels, which may be waiting for a lost peer, and frees its memory."""
    gone = threading.Event()

    def abort() -> None:
        try:
            backend.abort()
        finally:
            gone.set()

    _ABORTS.append(gone)
    threading.Thread(target=abort).start()
