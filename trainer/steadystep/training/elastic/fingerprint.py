"""Checks that all workers were built alike."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from steadystep.training.comm.group import Group
from steadystep.training.data.streams.identity import names_digest
from steadystep.training.elastic.context import RunContext
from steadystep.training.state.snapshot import tensor_bytes

_PROBES = 16


class Fingerprint:
    """What this worker trains, as lines that can be compared and shown."""

    def __init__(self, context: RunContext) -> None:
        settings = context.options.experiment.model_dump(by_alias=False, exclude={"samples", "max_micro_batch_size"})
        settings["verification"] = context.options.job.verification or "Enforce"
        settings |= {"sharding": context.options.sharding} if context.options.sharding else {}
        if context.streams:
            data = ["a stream", f"shards whose names hash to {names_digest(context.streams.sources)}"]
        else:
            data = [f"{context.timeline.samples} samples", f"contents that hash to {_probe(context.dataset)}"]
        self._lines = {
            "datasets": data,
            "settings": [f"{name}={value}" for name, value in settings.items()],
            "models": context.state.layout(),
            "devices": ["a GPU" if context.device.type == "cuda" else "no GPU that torch can use"],
        }
        self._json = json.dumps(self._lines).encode()
        self.digest = hashlib.sha256(self._json).hexdigest()

    def explain(self, group: Group, reference: int, odd_one: int) -> str:
        """Collective. The first difference between two ranks."""
        everyone = [json.loads(text) for text in group.gather_bytes(self._json)]
        return next(
            f"The workers' {kind} differ: worker {reference} has {expected}, but worker {odd_one} has {found}."
            for kind in self._lines
            for expected, found in zip_longest(everyone[reference][kind], everyone[odd_one][kind])
            if expected != found
        )


def _probe(dataset: Any) -> str:
    """Hash a few samples, but only of containers that merely hold them: a user's __getitem__ may do anything."""
    digest = hashlib.sha256()
    positions: Sequence[int] = range(0, len(dataset), -(-len(dataset) // _PROBES))
    while type(dataset) is Subset:
        dataset, positions = dataset.dataset, [int(dataset.indices[position]) for position in positions]
        digest.update(repr(positions).encode())

    def feed(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            # Coarsely: two kinds of CPU may compute the same data with other last bits.
            digest.update(tensor_bytes(value.bfloat16() if value.is_floating_point() else value))
        elif isinstance(value, np.ndarray) and value.dtype != object:
            digest.update((value.astype(np.float32) if value.dtype.kind == "f" else value).tobytes())
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                feed(item)
        elif isinstance(value, str | bytes | int | float):
            digest.update(repr(value).encode())

    if type(dataset) in (TensorDataset, torch.Tensor, np.ndarray, list, tuple):
        feed([dataset[position] for position in positions])
    return digest.hexdigest()[:12]
