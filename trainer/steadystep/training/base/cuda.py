"""Whether this process can use a GPU, and why not."""

import ctypes
import os
from typing import NamedTuple

import torch

from steadystep.contract import env
from steadystep.training.base.errors import NoGpu

OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


class MissingGpu(NamedTuple):
    cause: str
    remedy: str
    on_any_node: bool = False  # the image is at fault


def require_gpu() -> None:
    """Raises NoGpu in a pod that was given GPUs and finds none."""
    if os.environ.get(env.NEEDS_GPU) and (missing := missing_gpu()):
        message = f"This pod was given GPUs, and torch finds none. {missing.cause} {missing.remedy}"
        raise NoGpu(message, on_any_node=missing.on_any_node)


def missing_gpu() -> MissingGpu | None:
    try:
        torch.cuda.init()  # `is_available` would not say why, and under Relaunch does not even ask CUDA
    except (AssertionError, RuntimeError) as error:
        if torch.version.hip:
            return MissingGpu(f"torch says: {_first_line(error)}", "Check the node's ROCm driver and device plugin.")
        return likely_cause(torch.version.cuda, driver_cuda(), os.environ.get("CUDA_VISIBLE_DEVICES"), error)
    return None


def driver_cuda() -> str | None:
    """The newest CUDA that the driver supports, such as 12.4. None if its library is not to be found."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else f"{version.value // 1000}.{version.value % 1000 // 10}"


def likely_cause(built_for: str | None, supported: str | None, visible: str | None, error: Exception) -> MissingGpu:
    """From the CUDA that torch was built for, that which the driver supports, and CUDA_VISIBLE_DEVICES."""
    if built_for is None:
        cause = f"torch {torch.__version__} is built for the CPU alone."
        return MissingGpu(cause, "Install a CUDA build of torch.", on_any_node=True)
    if supported is None:
        return MissingGpu(
            "NVIDIA's driver library, libcuda.so.1, is not to be found.",
            "The node needs the driver, and a container needs NVIDIA's runtime: set the template's runtimeClassName "
            "(usually nvidia), or make that runtime the node's default.",
        )
    if _major(supported) < (needed := _major(built_for)):
        driver = f"driver {OLDEST_DRIVERS[needed]} or later" if needed in OLDEST_DRIVERS else "a newer driver"
        return MissingGpu(
            f"The driver is too old: it supports CUDA {supported}, and torch is built for CUDA {built_for}.",
            f"Install {driver}, or a torch that is built for CUDA {_major(supported)}.",
        )
    if visible is not None:
        cause = f"CUDA_VISIBLE_DEVICES is {visible[:200]!r}, and torch says: {_first_line(error)}"
        return MissingGpu(cause, "Remove that variable, or make it name a device that is here.")
    return MissingGpu(
        f"The driver is there, and no device can be used. torch says: {_first_line(error)}",
        "Run nvidia-smi here and on the node, and check the device plugin. A node with NVSwitch also needs "
        "NVIDIA's Fabric Manager.",
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:500].rstrip(".") + "."
