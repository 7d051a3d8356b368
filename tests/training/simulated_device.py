"""A CUDA device that is really the CPU. After `install` torch finds one, and the real code computes real numbers.

A tensor is on the device if its storage is tagged so. Like the real one, the device:

- refuses to mix its tensors with the host's, to give them to numpy, and to send the host's by NCCL;
- is waited for when a value is read, and delivers a copy that does not block only at the next wait;
- works behind the host's back, for as long as `keep_busy` says;
- adds up in another order where a tensor starts unevenly;
- has a limit to its memory.
"""

import contextlib
import os
import threading
import time
import traceback
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from steadystep.training.base import torch_private

CUDA, MEMORY = torch.device("cuda", 0), 2**28
aten = torch.ops.aten
_READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)
_TAKE_HOST_INDEXES = (aten.index, aten.index_put_, aten._index_put_impl_)
_stock = {name: getattr(torch.Tensor, name) for name in ("to", "device", "numpy", "tolist")}
_thread = threading.local()  # `target` is where the call under way puts new tensors; None if beside its arguments
_undelivered = []
_busy_until = 0.0

waits = []  # where the host has waited for the device
pinned_bytes = 0
calls = []  # of interest to tests, in their order


def keep_busy(seconds):
    global _busy_until
    _busy_until = max(_busy_until, time.monotonic()) + seconds


def is_busy():
    return time.monotonic() < _busy_until


def _on_device(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "on_device", False)


def _tag(result, on_device):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            if tensor.layout == torch.strided and not tensor.is_meta:
                tensor.untyped_storage().on_device = on_device
    return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _wait(*_):
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    waits.append(next(frame.name for frame in reversed(frames) if frame.filename != __file__))
    if not getattr(_thread, "on_side_stream", False):
        time.sleep(max(0, _busy_until - time.monotonic()))
    with _disable_current_modes(), torch.no_grad():
        while _undelivered:
            torch.Tensor.copy_(*_undelivered.pop())


def _transfer(destination, source, non_blocking):
    """The copy has been made. This gives it the manners of one that crosses the bus."""
    global pinned_bytes
    if not non_blocking:
        _wait()
    elif not _on_device(destination):
        pinned_bytes += destination.nbytes
        with _disable_current_modes():
            _undelivered.append((destination, destination.detach().clone()))
            destination.detach().fill_(77)
    return destination


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


@contextlib.contextmanager
def _on_thread(name, value):
    before = getattr(_thread, name, None)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs, kind, tensors = kwargs or {}, function.overloadpacket, _tensors((args, kwargs))
        if not hasattr(_thread, "target") or function.namespace == "c10d":  # gloo's threads inherit this mode
            return function(*args, **kwargs)
        there = any(map(_on_device, tensors))
        if kind is aten.copy_:
            result = function(*args, **kwargs)
            crosses = _on_device(args[0]) != _on_device(args[1]) and (args[1].dim() or _on_device(args[1]))
            return _transfer(*args[:2], any(args[2:])) if crosses else result
        if there:
            checked = _tensors((args[0], args[2:])) if kind in _TAKE_HOST_INDEXES else tensors
            written = _tensors(args[0]) if kind.__name__.endswith("_") else []
            if not all(_on_device(one) for one in (*written, *(one for one in checked if one.dim()))):
                raise RuntimeError(f"{function}: expected all tensors to be on the same device, but found two")
            if kind in _READS:
                _wait()
            if kind in (aten.linalg_vector_norm, aten._foreach_norm):
                args = (torch.utils._pytree.tree_map(_as_kernels_read, args[0]), *args[1:])
        result = function(*args, **kwargs)
        known = {id(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided}
        new = [
            one for one in _tensors(result) if one.layout == torch.strided and id(one.untyped_storage()) not in known
        ]
        if (target := _thread.target) is None:
            # What C++ makes from nothing is a gradient or one of DDP's buckets, or else its own bookkeeping.
            target = there if tensors else any(one.is_floating_point() for one in new)
        if target and any(one.nbytes > MEMORY for one in new):
            raise torch.OutOfMemoryError("CUDA out of memory")
        _tag(new, target)
        return result


def _as_kernels_read(tensor):
    return tensor.flatten().flip(0) if tensor.storage_offset() * tensor.itemsize % 16 else tensor


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if (device := kwargs.get("device")) is None or getattr(function, "__name__", "") == "_parse_to":
            if _tensors((args, kwargs)):
                return function(*args, **kwargs)
            with _on_thread("target", False):
                return function(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor):
            with _on_thread("target", None if _tensors(args) else False):
                return function(*args, **kwargs | {"device": None}).to(device)
        with _on_thread("target", _is_cuda(device)):
            return function(*args, **kwargs | ({"device": "cpu"} if _is_cuda(device) else {}))


def _to(self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return _stock["to"](self, *args, **kwargs)
    if device is None or _is_cuda(device) == _on_device(self):
        return _stock["to"](self, dtype or self.dtype, copy=copy)
    with _on_thread("target", _is_cuda(device)):
        return _transfer(_stock["to"](self, dtype or self.dtype, copy=True), self, non_blocking)


def _numpy(self, *, force=False):
    if _on_device(self) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _stock["numpy"](self.cpu(), force=force)


def _tolist(self):
    on_host = self.cpu()
    with _disable_current_modes():
        return _stock["tolist"](on_host)


def _grouped(lists, with_indices=False, group=torch._C._group_tensors_by_device_and_dtype):
    groups = group(lists, with_indices)
    return {(found[0][0][0].device, dtype): found for (_, dtype), found in groups.items()}


class _Event:
    def __init__(self, **_):
        self._time = 0

    def record(self, *_):
        self._time = max(_busy_until, time.monotonic())

    def query(self):
        return time.monotonic() >= self._time

    def elapsed_time(self, later):
        assert later.query(), "both events must be complete"
        return 1000 * (later._time - self._time)


class _Stream:
    def __init__(self, *_, **__):
        self.synchronize, self.wait_stream, self.is_capturing = _wait, lambda _: None, lambda: False

    def record_event(self, event=None):
        (event := event or _Event()).record()
        return event


class _Nccl:
    """gloo with NCCL's manners: after an error its operations end as if nothing were wrong, and only it knows."""

    fails_next = False

    @staticmethod
    def Options():
        return types.SimpleNamespace(config=types.SimpleNamespace(blocking=1))

    def __init__(self, store, rank, size, options):
        variables = {name: value for name, value in os.environ.items() if "NCCL_" in name}
        calls.append({"call": "nccl", "blocking": options.config.blocking, "env": variables})
        host = torch_private.gloo_options("127.0.0.1", timedelta(seconds=120))
        self._gloo, self._error = dist.ProcessGroupGloo(store, rank, size, host), torch_private.ErrorType.SUCCESS

    def __getattr__(self, operation):
        def start(*arguments):
            if not all(map(_on_device, _tensors(arguments))):
                raise ValueError("Tensors must be CUDA and dense")
            with _disable_current_modes():
                work = getattr(self._gloo, operation)(*arguments)
            return types.SimpleNamespace(is_completed=work.is_completed, wait=lambda: self._end(work, arguments))

        return start

    def _end(self, work, arguments):
        with contextlib.suppress(RuntimeError):
            work.wait()
            if not _Nccl.fails_next:
                return
        _Nccl.fails_next, self._error = False, torch_private.ErrorType.COMM_ERROR
        _tensors(arguments)[0].fill_(1)

    def get_error(self):
        return self._error

    def abort(self):
        calls.append({"call": "abort", "on_main_thread": threading.current_thread() is threading.main_thread()})


def fail_next_collective():
    _Nccl.fails_next = True


def _enter_modes():
    _thread.target = None
    _Placement().__enter__()
    _Kernels().__enter__()


def _in_modes(run):
    def wrapper(thread):
        with _on_thread("target", None), _Placement(), _Kernels():
            run(thread)

    return wrapper


def _autocast(self, device_type, *args, stock=torch.autocast.__init__, **kwargs):
    stock(self, "cpu", *args, **kwargs)


def _init_process_group(backend=None, *args, stock=dist.init_process_group, **kwargs):
    """A framework's own group is plain gloo, which takes these tensors for what they are."""
    kwargs.pop("device_id", None)
    stock("gloo", *args, **kwargs)


def install():
    for name, value in {
        "device": property(lambda self: CUDA if _on_device(self) else _stock["device"].__get__(self)),
        "is_cuda": property(_on_device),
        "is_cpu": property(lambda self: self.device.type == "cpu"),
        "to": _to,
        "cpu": lambda self, **_: self.to("cpu"),
        "cuda": lambda self, *_, **__: self.to(CUDA),
        "numpy": _numpy,
        "tolist": _tolist,
        "pin_memory": lambda self, *_: self,
    }.items():
        setattr(torch.Tensor, name, value)
    for name, value in {
        "is_available": lambda: True,
        "is_bf16_supported": lambda **_: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "device": lambda _: contextlib.nullcontext(),
        "get_device_name": lambda *_: "Simulated",
        "get_device_capability": lambda *_: (7, 0),
        "mem_get_info": lambda *_: (MEMORY, MEMORY),
        "set_per_process_memory_fraction": lambda *_: None,
        "empty_cache": lambda: calls.append({"call": "empty_cache"}),
        "synchronize": _wait,
        "current_stream": _Stream,
        "Stream": _Stream,
        "stream": lambda stream: _on_thread("on_side_stream", True),
        "Event": _Event,
        "manual_seed": lambda _: None,  # the device draws from the host's generator
        "manual_seed_all": lambda _: None,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
    }.items():
        setattr(torch.cuda, name, value)
    torch.accelerator.current_stream = _Stream
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch._C._group_tensors_by_device_and_dtype = _grouped
    torch.autocast.__init__, dist.init_process_group, dist.ProcessGroupNCCL = _autocast, _init_process_group, _Nccl
    threading.Thread.run = _in_modes(threading.Thread.run)
    _enter_modes()
