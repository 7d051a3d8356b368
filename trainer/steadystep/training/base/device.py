"""The device that a worker computes on."""

import os
import platform
import time
from collections.abc import Iterable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from steadystep.training.base import torch_private
from steadystep.training.base.cuda import require_gpu
from steadystep.training.base.errors import Refusal

Precision = Literal["fp32", "bf16", "fp16"]
_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(model: nn.Module) -> torch.device:
    require_gpu()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    else:
        index = next((p.device.index for p in model.parameters() if p.is_cuda), torch.cuda.current_device())
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def pin_arithmetic() -> None:
    """Fix the choices of kernel and thread count that would change the last bits of a result."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = False
    if torch.cuda.is_available():
        torch.use_deterministic_algorithms(True)


def describe_hardware(device: torch.device) -> str:
    """All that changes the last bits of a result."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor} on {torch.get_num_threads()} threads, torch {torch.__version__}"


def await_copies(gpus: Iterable[torch.device]) -> None:
    """Those to pinned memory, which do not block. Not the whole GPU: one of its streams may be stuck on a lost peer."""
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()


def to_host(tensors: Iterable[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """With one wait for the device, however many they are."""
    if device.type != "cuda":
        return list(tensors)
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    await_copies([device])
    return copies


class Stopwatch:
    """Times work by the device's clock, since the host only hands it out."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started = self._stopped = self._now()

    def stop(self) -> None:
        self._stopped = self._now()

    @property
    def seconds(self) -> float:
        """Once the device has been waited for."""
        if self._device.type == "cuda":
            return float(self._started.elapsed_time(self._stopped)) / 1000
        return float(self._stopped - self._started)

    def _now(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()


class ComputeDevice:
    """Readies batches and the forward pass for one model on one device."""

    def __init__(self, model: nn.Module, device: torch.device, precision: Precision) -> None:
        if precision not in _AUTOCAST:
            raise Refusal(f"precision must be one of {', '.join(_AUTOCAST)}, not {precision!r}.")
        self.device = device
        self.precision = precision
        self.compiled = any(map(torch_private.is_compiled, model.modules()))

    def move(self, model: nn.Module, optimizer: torch.optim.Optimizer, extras: Iterable[object]) -> None:
        """In place, so that all stay the user's own objects."""
        for module in (model, *extras):
            if isinstance(module, nn.Module):
                module.to(self.device)
        for group in optimizer.param_groups:
            for parameter in group["params"]:  # it may train some that no module holds
                if parameter.device != self.device:
                    parameter.data = parameter.data.to(self.device)
        if optimizer.state and self.device.type != "cpu":
            optimizer.load_state_dict(optimizer.state_dict())  # loading puts the state beside its parameters

    @property
    def dtype(self) -> torch.dtype | None:
        """That of autocast."""
        return _AUTOCAST[self.precision]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, dtype=self.dtype, enabled=self.dtype is not None)

    def place(self, batch: Any) -> Any:
        """Move the tensors in a batch to the device, and leave all else as it is."""
        if self.device.type == "cpu" and not self.compiled:
            return batch
        if isinstance(batch, torch.Tensor):
            return self._place_tensor(batch)
        if isinstance(batch, MutableMapping):
            placed = copy(batch)
            placed.update({key: self.place(value) for key, value in batch.items()})
            return placed
        if isinstance(batch, Mapping):
            return {key: self.place(value) for key, value in batch.items()}
        if isinstance(batch, tuple) and hasattr(batch, "_fields"):
            return type(batch)(*map(self.place, batch))
        if isinstance(batch, list | tuple):
            return type(batch)(map(self.place, batch))
        if is_dataclass(batch) and not isinstance(batch, type):
            return replace(batch, **{f.name: self.place(getattr(batch, f.name)) for f in fields(batch) if f.init})
        return batch.to(self.device) if hasattr(batch, "to") else batch

    def _place_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self.device, non_blocking=True)
        if self.compiled and tensor.dim():
            torch_private.mark_batch_dynamic(tensor)  # so that a resize does not compile again
        return tensor
