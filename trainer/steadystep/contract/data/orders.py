"""Which index of a map-style dataset stands at each position of an epoch."""

import functools
import json
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import BinaryIO, Protocol

from steadystep.contract.order import EpochOrder, derive_seed, mix, shuffled
from steadystep.contract.settings import Experiment

_SORTED_STEPS = 32  # whose samples are sorted by length together


class Order(Protocol):
    def __getitem__(self, position: int, /) -> int: ...


def epoch_order(experiment: Experiment, epoch: int, values: Sequence[int] = ()) -> Order:
    """`values` are the samples' lengths, or the running sums of their weights."""
    assert experiment.samples is not None
    match experiment.order and experiment.order.kind:
        case "Sequential":
            return range(experiment.samples)
        case "Weighted":
            return _Draws(values, derive_seed("draws", experiment.seed, epoch))
        case "ByLength":
            return _ByLength(values, experiment, epoch)
    return EpochOrder(experiment.samples, experiment.seed, epoch)


def write_values(file: BinaryIO, values: "array[int]") -> None:
    file.write(json.dumps({"version": 1, "values": "int64"}).encode() + b"\n")
    file.write(values.tobytes())


def read_values(file: BinaryIO) -> "array[int]":
    file.readline()
    return array("q", file.read())


class _Draws:
    """With replacement."""

    def __init__(self, sums: Sequence[int], key: int) -> None:
        self._sums, self._key = sums, key

    def __getitem__(self, position: int) -> int:
        return bisect_right(self._sums, mix(mix(position) ^ self._key) * self._sums[-1] >> 64)


class _ByLength:
    """The usual order, in windows that are sorted and cut into steps. A window's whole steps are then shuffled."""

    def __init__(self, lengths: Sequence[int], experiment: Experiment, epoch: int) -> None:
        self._lengths, self._batch = lengths, experiment.global_batch_size
        self._order = EpochOrder(len(lengths), experiment.seed, epoch)
        self._seed = derive_seed("lengths", experiment.seed, epoch)
        self._window = functools.lru_cache(maxsize=2)(self._sorted_window)

    def __getitem__(self, position: int) -> int:
        number, place = divmod(position, _SORTED_STEPS * self._batch)
        return self._window(number)[place]

    def _sorted_window(self, number: int) -> list[int]:
        batch, start = self._batch, number * _SORTED_STEPS * self._batch
        indexes = [self._order[at] for at in range(start, min(start + _SORTED_STEPS * batch, len(self._lengths)))]
        # An epoch's short step is left unsorted, or dropping it would always drop the longest samples.
        whole = len(indexes) // batch * batch
        ranked = sorted(indexes[:whole], key=self._lengths.__getitem__)
        steps = shuffled(whole // batch, self._seed ^ number)
        return [index for step in steps for index in ranked[step * batch : (step + 1) * batch]] + indexes[whole:]
