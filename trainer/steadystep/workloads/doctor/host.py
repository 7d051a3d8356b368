"""What a probe can see of its own machine or container, without torch."""

import ctypes
import os
import resource
import shutil
import sysconfig
import tempfile
from pathlib import Path

from steadystep.contract.doctor import Facts, Finding

_ENOUGH_SHM_MIB = 1024
_MORE_SHM = (
    "NCCL and loader processes pass data through it. In a pod, mount an emptyDir of medium Memory there, with no "
    "sizeLimit or a larger one. With Docker, pass --shm-size=8g."
)


def check_compiler() -> Finding:
    """It looks where Triton does."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if compiler and has_headers:
        return Finding(check="compiler", status="ok", message=f"{compiler}, and Python's headers")
    return Finding(
        check="compiler",
        status="warning",
        message="Python's headers are missing" if compiler else "there is no C compiler",
        advice="torch.compile needs a compiler and Python's headers. On Debian or Ubuntu, install g++ and python3-dev.",
    )


def check_shared_memory(folder: Path) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"x")
        free = shutil.disk_usage(folder).free // 2**20
    except OSError as error:
        message = f"{folder} cannot be written: {error.strerror}"
        return Finding(check="shm", status="failed", message=message, advice=_MORE_SHM)
    facts: Facts = {"freeMiB": free}
    if free < _ENOUGH_SHM_MIB:
        message = f"{folder} has only {free} MiB free"
        return Finding(check="shm", status="warning", message=message, advice=_MORE_SHM, facts=facts)
    return Finding(check="shm", status="ok", message=f"{folder} has {free / 1024:.0f} GiB free", facts=facts)


def rdma_obstacle() -> str:
    """The first thing to mend where NCCL has found no use for RDMA."""
    if not any(Path("/dev/infiniband").glob("uverbs*")):
        return "No RDMA device is visible. If the nodes have InfiniBand, RoCE or EFA, ask for it in the pod template."
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return "There is an RDMA device, and no libibverbs. Install libibverbs1 and ibverbs-providers in the image."
    if (locked := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) != resource.RLIM_INFINITY:
        return f"RDMA must lock memory, and only {locked // 1024} KiB may be. Lift the container runtime's limit."
    return "There is an RDMA device. Check its ports with ibv_devinfo, and NCCL_IB_HCA; EFA needs AWS's NCCL plugin."
