"""Reads the large tensors of a checkpoint one at a time, so that a worker takes only its own part."""

import abc
import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from steadystep.store import Location
from steadystep.training.base.dtensors import is_dtensor, local_part, own_rows
from steadystep.training.base.errors import Refusal
from steadystep.training.state.parameter_state import StateLayout, TensorLayout, put_state, take_apart
from steadystep.training.state.serialization import unflatten_state
from steadystep.training.state.training_state import Snapshot, TrainingState
from steadystep.training.storage.safetensors_files import SafetensorsFile

INDEX = "state.json"

_BUFFER_BYTES = 2**16  # a store's reader would fetch far ahead of each tensor


class StoredState(abc.ABC):
    weights: Mapping[str, str]  # the tensors' names, by the keys of the model's state_dict
    layouts: Mapping[str, StateLayout]  # of the optimizer's state, by the parameters' names

    @abc.abstractmethod
    def shape_of(self, name: str) -> torch.Size: ...

    @abc.abstractmethod
    def read(self, name: str, rows: range | None = None) -> torch.Tensor: ...

    def optimizer_state(self, state: TrainingState, name: str) -> dict[Any, Any]:
        """Beside its parameter, and cut up like it."""
        if name not in self.layouts:
            return {}
        parameter, layout = state.named_parameters[name], self.layouts[name]
        fused = (group for group in state.optimizer.param_groups if group.get("fused") or group.get("capturable"))
        counts_on_device = any(id(parameter) in map(id, group["params"]) for group in fused)
        tensors = []
        for one in layout.tensors:
            on_device = counts_on_device or not one.name.endswith("/step")  # where torch itself would load it
            tensors.append(TensorLayout(one.name, one.dtype, one.shape, on_device).new(parameter))
            self._read_into(tensors[-1], one.name)
        return layout.filled(tensors)

    def load_rows(self, state: TrainingState) -> None:
        """Under `Full`: this worker's part of the weights and of the optimizer's state."""
        for key, weight in state.sharded_weights().items():
            if key not in self.weights or self.shape_of(self.weights[key]) != weight.shape:
                raise Refusal(f"The run's model does not fit this script's: it has no {key} of {tuple(weight.shape)}.")
            self._read_into(weight, self.weights[key])
        for name, parameter in state.named_parameters.items():
            put_state(state.optimizer, parameter, self.optimizer_state(state, name))

    def _read_into(self, tensor: torch.Tensor, name: str) -> None:
        local_part(tensor).copy_(self.read(name, own_rows(tensor) if is_dtensor(tensor) else None))


class StoredWhole(StoredState):
    """The checkpoint of a job without sharding, which is one file and so in memory already."""

    def __init__(self, snapshot: Snapshot) -> None:
        model, optimizer = (snapshot["parts"][part] for part in ("model", "optimizer"))
        self.weights, self._tensors = {key: key for key in model}, dict(model)
        self.layouts = layouts = dict[str, StateLayout]()
        if "groups" not in snapshot:
            raise Refusal("This checkpoint does not name its parameters. Resume it once without sharding.")
        for index, name in _numbered_names(snapshot):
            layouts[name], tensors = take_apart(optimizer["state"].get(index, {}), name)
            self._tensors |= {one.name: tensor for one, tensor in zip(layouts[name].tensors, tensors, strict=True)}

    def shape_of(self, name: str) -> torch.Size:
        return torch.Size(self._tensors[name].shape)

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name]
        return tensor if rows is None else tensor[rows.start : rows.stop]


class StoredShards(StoredState):
    """Its files are closed with the `stack`."""

    def __init__(self, path: Location, stack: contextlib.ExitStack) -> None:
        index = json.loads((path / INDEX).read_bytes())
        self._path, self._stack, self._outline = path, stack, index["state"]
        self._file_of = {name: file for file, names in index["files"].items() for name in names}
        self._files: dict[str, SafetensorsFile] = {}
        self.weights = index["weights"]
        self.layouts = {name: StateLayout.from_json(layout) for name, layout in index["optimizer"].items()}

    def shape_of(self, name: str) -> torch.Size:
        return self._file_with(name).shape_of(name)

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        return self._file_with(name).read(name, rows)

    def snapshot(self, *, without: Collection[str], with_optimizer: bool) -> Snapshot:
        """`without` has keys of the model's state_dict."""
        skipped = {self.weights.get(key) for key in without}
        tensors = {name: torch.empty(0) if name in skipped else self.read(name) for name in self._outside_optimizer()}
        snapshot: Snapshot = unflatten_state(self._outline, tensors)
        for index, name in _numbered_names(snapshot) if with_optimizer else ():
            if layout := self.layouts.get(name):
                state = layout.filled([self.read(one.name) for one in layout.tensors])
                snapshot["parts"]["optimizer"]["state"][index] = state
        return snapshot

    def _outside_optimizer(self) -> set[str]:
        return self._file_of.keys() - {one.name for layout in self.layouts.values() for one in layout.tensors}

    def _file_with(self, name: str) -> SafetensorsFile:
        if (file := self._file_of[name]) not in self._files:
            self._files[file] = SafetensorsFile(
                self._stack.enter_context((self._path / file).open("rb", _BUFFER_BYTES))
            )
        return self._files[file]


def _numbered_names(snapshot: Snapshot) -> Iterator[tuple[int, str]]:
    """The optimizer's parameters, with the numbers that its state_dict has for them."""
    for group, names in zip(snapshot["parts"]["optimizer"]["param_groups"], snapshot["groups"], strict=True):
        yield from zip(group["params"], names, strict=True)
