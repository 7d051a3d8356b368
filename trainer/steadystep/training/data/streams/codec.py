"""A sample as bytes. It is pickle's format, but reading it back can call nothing other than the few functions here."""

import collections
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import sys
from typing import Any, cast

import numpy as np
import torch

from steadystep.training.base.errors import Refusal


def encode(sample: Any) -> bytes:
    writer = _Writer(file := io.BytesIO(), protocol=4)
    writer.fast = True  # or the bytes would depend on which equal strings are one object
    writer.dump(sample)
    return file.getvalue()


def decode(data: bytes | memoryview) -> Any:
    return _Reader(io.BytesIO(data)).load()


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def _array_of_objects(items: list[Any], shape: tuple[int, ...]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _scalar(array: Any) -> Any:
    return array[()]


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    kind = getattr(torch, dtype)
    return (torch.frombuffer(bytearray(data), dtype=kind) if data else torch.empty(0, dtype=kind)).view(shape)


def _image(mode: str, size: tuple[int, int], data: bytes, palette: list[int] | None) -> Any:
    image = __import__("PIL.Image").Image.frombytes(mode, size, data)
    if palette:
        image.putpalette(palette)
    return image


def _class(module: str, name: str) -> Any:
    """Only one that the script has imported, and whose instances do nothing as they go."""
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part)
    if not isinstance(found, type) or hasattr(found, "__del__"):
        raise pickle.UnpicklingError(f"{module}.{name} is no class of plain data")
    return found


def _instance(module: str, name: str, fields: dict[str, Any]) -> Any:
    vars(instance := object.__new__(_class(module, name))).update(fields)
    return instance


def _named_tuple(module: str, name: str, items: tuple[Any, ...]) -> Any:
    return tuple.__new__(_class(module, name), items)


def _member(module: str, name: str, member: str) -> Any:
    return _class(module, name).__members__[member]


_REBUILDERS = (_array, _array_of_objects, _scalar, _tensor, _image, _instance, _named_tuple, _member)
_VALUES = (bytearray, complex, range, collections.OrderedDict, collections.Counter, decimal.Decimal, pathlib.PosixPath)
_OF_NUMPY = {torch.uint8, torch.int32, torch.int64, torch.float32}  # the usual ones, which need no view
_TIMES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone)
_ALLOWED: dict[tuple[str, str], Any] = {
    (one.__module__, one.__name__): one for one in (*_REBUILDERS, *_VALUES, *_TIMES)
}
_IDS, _IDS_OF_TYPES = set(map(id, _ALLOWED.values())), set(map(id, (*_VALUES, *_TIMES)))


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in _IDS or id(kind) in _IDS_OF_TYPES:
            return NotImplemented
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            plain = value if value.dtype in _OF_NUMPY else value.detach().reshape(-1).contiguous().view(torch.uint8)
            data = plain.numpy(force=True).tobytes()
            return _tensor, (data, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if isinstance(value, np.generic):
            return _scalar, (np.asarray(value),)
        if isinstance(value, np.ndarray) and value.dtype == object:
            return _array_of_objects, (value.reshape(-1).tolist(), value.shape)
        if isinstance(value, np.ndarray) and value.dtype.names is None:
            return _array, (value.tobytes(), value.dtype.str, value.shape)
        if kind.__module__.startswith("PIL.") and hasattr(value, "tobytes"):
            return _image, (value.mode, value.size, value.tobytes(), value.getpalette())
        where = kind.__module__, kind.__qualname__
        if "<locals>" not in kind.__qualname__ and not hasattr(kind, "__del__"):
            if isinstance(value, enum.Enum):
                return _member, (*where, value.name)
            if isinstance(value, tuple) and hasattr(kind, "_fields"):
                return _named_tuple, (*where, tuple(value))
            if cast(Any, kind).__new__ is object.__new__ and hasattr(value, "__dict__") and not callable(value):
                return _instance, (*where, vars(value))
        raise Refusal(
            f"A stream's sample holds a {kind.__qualname__}, which cannot be sent between workers. Yield tensors, "
            "arrays, images, text, numbers and containers of those, and make anything else in collate_fn."
        )


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a sample")
        return _ALLOWED[module, name]
