"""Parameters that are not trained. They are known by their digests, so that they need be stored and sent only once."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from steadystep.training.base import torch_private
from steadystep.training.base.checksums import checksum
from steadystep.training.base.dtensors import is_dtensor
from steadystep.training.state.serialization import identity
from steadystep.training.state.snapshot import tensor_bytes

Place = tuple[str, str, str]  # a part of the state, a key in its state_dict, and the digest of what is there
Frozen = Mapping[Place, torch.Tensor]

_WORTH_IT = 2**20  # bytes, of all together


class FrozenParameters:
    def __init__(self, parts: Mapping[str, nn.Module]) -> None:
        self._parts = parts
        self._known: dict[int, tuple[object, str]] = {}  # by id of the parameter: its mark, and its digest then

    def find(self) -> Frozen:
        """Without those that the script has changed by hand, as it does an average."""
        places = list(self._places())
        parameters = {id(parameter): parameter for *_, parameter in places}
        self._known = {key: self._renewed(parameter) for key, parameter in parameters.items()}
        return {(part, key, digest): one.data for part, key, one in places if (digest := self._known[id(one)][1])}

    def loaded(self, places: Iterable[Place]) -> None:
        """From a snapshot that had these."""
        digests = {(part, key): digest for part, key, digest in places}
        found = self._places() if digests else ()
        self._known = {id(one): (_mark(one), digests[part, key]) for part, key, one in found if (part, key) in digests}

    def _places(self) -> Iterator[tuple[str, str, nn.Parameter]]:
        parameters = (one for part in self._parts.values() for one in part.parameters() if not one.requires_grad)
        frozen = {identity(one): one for one in parameters if _is_plain(one)}
        if sum(one.nbytes for one in frozen.values()) >= _WORTH_IT:
            for name, part in self._parts.items():
                for key, value in part.state_dict().items():
                    if _is_plain(value) and identity(value) in frozen:
                        yield name, key, frozen[identity(value)]

    def _renewed(self, parameter: nn.Parameter) -> tuple[object, str]:
        if known := self._known.get(id(parameter)):
            return known if known[1] and known[0] == _mark(parameter) else (None, "")
        hashed = hashlib.sha256(f"{parameter.dtype}{tuple(parameter.shape)}".encode())
        hashed.update(tensor_bytes(parameter))
        return _mark(parameter), hashed.hexdigest()[:32]


def put_back(snapshot: dict[str, Any], frozen: Frozen) -> None:
    """Into a snapshot that was made without them."""
    for (part, key, _), tensor in frozen.items():
        snapshot["parts"][part][key] = tensor


def _mark(parameter: nn.Parameter) -> object:
    """Tells of a change at the speed of memory, which a digest is far from."""
    return torch_private.times_changed(parameter), checksum([parameter.data])


def _is_plain(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not is_dtensor(value)
    return is_dense and bool(value.numel() and value.data_ptr())
