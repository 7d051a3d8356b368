"""Computes a few samples outside any step, to compare one worker with another or with a checkpoint."""

import contextlib
import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from steadystep.contract.order import derive_seed
from steadystep.training.base import torch_private
from steadystep.training.base.checksums import checksum
from steadystep.training.base.device import describe_hardware
from steadystep.training.base.dtensors import reshard
from steadystep.training.data.fetching import MicroBatch
from steadystep.training.data.seeding import generator_states, generators_preserved, seed_generators
from steadystep.training.state.findings import Probe
from steadystep.training.state.serialization import flatten_state
from steadystep.training.state.snapshot import plain
from steadystep.training.state.training_state import TrainingState

MOST_SAMPLES, _MOST_TRIES = 4, 8
_LARGEST_COPY = 2**24  # bytes, of an object in `state` that the loss function might change
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@dataclass(frozen=True)
class Prober:
    state: TrainingState
    device: torch.device
    fetch: Callable[[range], MicroBatch]  # these positions of the first epoch
    loss: Callable[[MicroBatch], tuple[torch.Tensor, float]] | None  # its sum and its count
    autocast: torch.dtype | None = None
    collective: bool = False  # the loss may itself call on all workers, as a framework's can
    forget: Callable[[], None] = lambda: None  # what `fetch` has kept of an earlier probe
    is_split: bool = True  # whether `loss` is given a step in parts

    def probe(self, samples: int, dataset_length: int) -> Probe:
        """Of the first samples that have a finite loss: one that is not would agree with any other."""
        for start in range(0, dataset_length - samples + 1, samples)[:_MOST_TRIES]:
            found = self._probe_at(start, samples)
            if found.loss is None or math.isfinite(found.loss):
                break
        return found

    def _probe_at(self, start: int, samples: int) -> Probe:
        data, loss, gradient, random, error = None, None, None, False, None
        try:
            with self._without_trace():
                micro_batch = self.fetch(range(start, start + samples))
                data = _describe(micro_batch.batch)
                if self.loss:
                    total, count, random = self._seeded_loss(micro_batch)
                    loss = total.item() / count if count else math.nan
                    gradient = self._gradient_norm(total / (count or 1))
        except torch.OutOfMemoryError:
            pass  # that says nothing of the script
        except Exception as caught:  # nor may a check end a job that trains
            error = f"{type(caught).__name__}: {caught}"[:300]
        return Probe(
            step=self.state.step,
            start=start,
            samples=samples,
            hardware=describe_hardware(self.device),
            on_gpu=self.device.type == "cuda",
            epsilon=self._epsilon(),
            data=data,
            loss=loss,
            gradient=gradient,
            random=random,
            error=error,
        )

    def whole_and_halves(self, samples: int) -> tuple[float, float] | None:
        """The two mean losses, if they differ for another reason than dropout, BatchNorm or the seeded generators."""
        if not self.is_split:
            return None
        try:
            losses = [
                self._steady_loss(part) for part in (range(samples), range(samples // 2), range(samples // 2, samples))
            ]
        except Exception:  # the script need not cope with so few samples
            return None
        (whole, count, random), *halves = losses
        if random or not count or not (counts := sum(half[1] for half in halves)):
            return None
        means = whole / count, sum(half[0] for half in halves) / counts
        return None if _is_close(*means, _tolerance(self._epsilon(), same_kernels=False)) else means

    def _steady_loss(self, positions: range) -> tuple[float, float, bool]:
        with self._without_trace():
            for module in self.state.modules.values():
                module.training &= not isinstance(module, (torch_private.BatchNorm, *_DROPOUTS))
            total, count, random = self._seeded_loss(self.fetch(positions))
            return total.item(), count, random

    def _seeded_loss(self, micro_batch: MicroBatch) -> tuple[torch.Tensor, float, bool]:
        assert self.loss is not None
        seed_generators(derive_seed("probe"), self.device)
        before = generator_states(self.device)
        total, count = self.loss(micro_batch)
        return total, count, generator_states(self.device) != before

    def _gradient_norm(self, loss: torch.Tensor) -> float | None:
        """Not by `backward`, which would touch `.grad` and be seen by DDP."""
        trainable = [parameter for parameter in self.state.parameters if parameter.requires_grad]
        if self.collective or not (loss.requires_grad and trainable) or torch_private.has_inner_backward(loss):
            return None
        norms: list[torch.Tensor] = []

        def keep_only_norm(gradient: torch.Tensor | None) -> torch.Tensor | None:
            """So that the whole gradient is never in memory."""
            if gradient is None:
                return None
            norms.extend(torch_private.norm_of_each([gradient]))
            return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

        with contextlib.ExitStack() as hooks:
            for parameter in trainable:
                hooks.enter_context(parameter.register_hook(keep_only_norm))
            torch.autograd.grad(loss, trainable, allow_unused=True)
        return math.hypot(*map(float, norms))

    def _epsilon(self) -> float:
        types = {p.dtype for p in self.state.parameters if p.is_floating_point()} | {self.autocast or torch.float64}
        return max(torch.finfo(one).eps for one in types)

    @contextlib.contextmanager
    def _without_trace(self) -> Iterator[None]:
        modules = self.state.modules.values()
        members = [(one, dict(one)) for module in modules for one in (vars(module), *torch_private.own_members(module))]
        tensors = {id(one): one for _, own in members for one in own.values() if type(one) is torch.Tensor}
        values = [(one, one.clone()) for one in tensors.values() if not one.requires_grad]
        extras = [(one, before) for one in self.state.extras.values() if (before := _small_state(one))]
        # Compiling for this size would take far longer than running without.
        compiled = self.state.compiled
        try:
            with (
                generators_preserved(self.device),
                torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext(),
            ):
                yield
        finally:
            reshard(modules if self.state.is_sharded else ())
            for now, before in members:
                if now.keys() != before.keys() or any(now[key] is not value for key, value in before.items()):
                    now.clear()
                    now.update(before)
            for tensor, value in values:
                if not torch.equal(tensor.to_dense(), value.to_dense()):
                    tensor.data.copy_(value)
            for extra, before in extras:
                if _summary(before) != _summary(_small_state(extra)):
                    extra.load_state_dict(before)


def difference(expected: Probe, found: Probe) -> str | None:
    """In words, or None if they agree as far as rounding allows."""
    if found.error or expected.error:
        return f"it fails with {found.error}" if not expected.error else None
    if expected.start != found.start and None not in (expected.loss, found.loss):
        return "the loss differs: it is finite for only one of them"
    alike = expected.hardware == found.hardware
    tolerance = _tolerance(max(expected.epsilon, found.epsilon), same_kernels=alike)
    data_differs = bool(expected.data and found.data) and not all(
        _is_close(ours, theirs, allowed)
        for ours, theirs, allowed in zip(
            expected.data or (), found.data or (), (0, 1e-12 if alike else 1e-4), strict=True
        )
    )
    data = "the data differs: the same indexes gave other samples"
    # Two kinds of GPU may draw other numbers from one seed.
    if expected.loss is None or found.loss is None or (expected.random and not alike and expected.on_gpu):
        return data if data_differs else None
    # Data that changes no result, such as the path of a file, is no difference.
    if not _is_close(expected.loss, found.loss, tolerance):
        return data if data_differs else f"the loss differs on the same data: {found.loss:.9g}, not {expected.loss:.9g}"
    if expected.gradient is None or found.gradient is None or _is_close(expected.gradient, found.gradient, tolerance):
        return None
    norms = f"a norm of {found.gradient:.9g}, not {expected.gradient:.9g}"
    return data if data_differs else f"the loss's gradient differs on the same data: {norms}"


def _tolerance(epsilon: float, *, same_kernels: bool) -> float:
    return float(min(epsilon**0.75, 1e-3) if same_kernels else min(epsilon**0.4, 0.05))


def _is_close(first: float, second: float, tolerance: float) -> bool:
    if not (math.isfinite(first) or math.isfinite(second)):
        return True
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance / 1000)


def _describe(batch: Any) -> tuple[float, float]:
    """Floats are kept apart, since two kinds of CPU may make the same sample with other last bits."""
    exact, floats = 0, 0.0
    pending = [batch]
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value.astype(np.float64 if value.dtype.kind == "f" else np.int64))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            flat = value.detach().cpu().reshape(-1)
            if flat.is_floating_point():
                numbers = flat.double().nan_to_num(0, 0, 0)
                floats += float(
                    (numbers + 2 * numbers.abs()) @ (torch.arange(len(flat), device="cpu") % 251 + 251).double()
                )
            value = repr((value.shape, 0 if flat.is_floating_point() else checksum([flat])))
        if is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, Mapping):
            pending += [value[key] for key in sorted(value, key=str)]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, str | bytes | int | float):
            exact = zlib.crc32(ascii(value).encode(), exact)
    return exact, floats


def _small_state(extra: Any) -> Any:
    if isinstance(extra, nn.Module):
        return None  # its members are put back one by one
    state = plain(extra.state_dict(), "state", copy_tensors=False)
    size = sum(tensor.nbytes for tensor in flatten_state(state)[1].values())
    return copy.deepcopy(state) if size <= _LARGEST_COPY else None


def _summary(state: Any) -> object:
    outline, tensors = flatten_state(state)
    return repr(outline), checksum(tensors.values())
