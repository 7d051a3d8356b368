"""Files in the safetensors format. Its own library would hold a whole file in memory, and cannot read from a store."""

import json
import struct
from collections.abc import Mapping
from typing import BinaryIO

import torch

from steadystep.training.base.errors import Refusal
from steadystep.training.state.snapshot import tensor_bytes
from steadystep.training.storage.tensor_files import Digesting

_CODES = {
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")


def write_safetensors(tensors: Mapping[str, torch.Tensor], file: BinaryIO) -> str:
    """Copies one tensor to the host at a time. Returns the file's SHA-256."""
    header, end = dict[str, object](), 0
    widest_first = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each is aligned
    for name in widest_first:
        if (tensor := tensors[name]).dtype not in _CODES:
            raise Refusal(f"{name} is of {tensor.dtype}, which a sharded checkpoint cannot hold.")
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text, digesting = json.dumps(header).encode(), Digesting(file)
    text += b" " * (-len(text) % 8)
    digesting.write(_LENGTH.pack(len(text)) + text)
    for name in widest_first:
        if tensors[name].numel():
            digesting.write(tensor_bytes(tensors[name]))
    return digesting.digest.hexdigest()


class SafetensorsFile:
    def __init__(self, file: BinaryIO) -> None:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        self._file, self._header, self._start = file, json.loads(file.read(length)), _LENGTH.size + length

    def shape_of(self, name: str) -> torch.Size:
        return torch.Size(self._header[name]["shape"])

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        entry, shape = self._header[name], self.shape_of(name)
        tensor = torch.empty(shape if rows is None else (len(rows), *shape[1:]), dtype=_DTYPES[entry["dtype"]])
        if tensor.numel():
            skipped = rows.start * tensor[0].nbytes if rows else 0
            self._file.seek(self._start + entry["data_offsets"][0] + skipped)
            if self._file.readinto(tensor_bytes(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
                raise OSError(f"a checkpoint's file ends within {name}")
        return tensor
