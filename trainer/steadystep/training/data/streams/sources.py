"""What a script gives as a stream or a mixture."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from steadystep.contract.data.streams import MAX_SHARDS, MAX_SOURCES
from steadystep.contract.settings import SourceShape
from steadystep.training.base.errors import Refusal
from steadystep.training.base.validation import dataset_length

# Steps of a Hugging Face dataset that give other samples shard by shard than over the whole.
_OF_THE_WHOLE = ("Take", "Skip", "Step", "Repeat", "Cycling", "Concatenated", "Shuffled", "Selected")


class Stream(IterableDataset[Any]):
    """Samples that are read from shards of any lengths. `read(shard)` yields one shard's, and may filter or pack.

    Up to `shuffle_buffer` samples are shuffled among each other, and the shards are shuffled for each epoch.
    """

    def __init__(self, shards: Iterable[Any], read: Callable[[Any], Iterable[Any]], shuffle_buffer: int = 0) -> None:
        if isinstance(shards, str | bytes | os.PathLike | set | frozenset) or not isinstance(shards, Iterable):
            raise Refusal(
                f"A Stream's shards must be a list, in the same order everywhere, not {type(shards).__name__}."
            )
        self._shards = shards if isinstance(shards, range) else list(shards)
        if not 0 < len(self._shards) <= MAX_SHARDS:
            raise Refusal(f"A Stream needs from 1 to {MAX_SHARDS:,} shards, and has {len(self._shards):,}.")
        if not callable(read):
            raise Refusal("A Stream's read must be a function that yields a shard's samples.")
        if not isinstance(shuffle_buffer, int) or shuffle_buffer < 0:
            raise Refusal(f"shuffle_buffer must be a whole number of at least 0, not {shuffle_buffer!r}.")
        self._read, self._shuffle_buffer = read, shuffle_buffer

    def __iter__(self) -> Iterator[Any]:
        """Shard after shard, unshuffled: to look at. A run has its own order."""
        for shard in self._shards:
            yield from self._read(shard)


class Mix(IterableDataset[Any]):
    """Takes from each source in proportion to its weight. One that runs out begins its next epoch."""

    def __init__(self, sources: Iterable[tuple[Any, float]]) -> None:
        try:
            pairs = [(source, float(weight)) for source, weight in sources]
        except (TypeError, ValueError):
            raise Refusal("A Mix takes a list of (source, weight) pairs.") from None
        weights = [weight for _, weight in pairs]
        if not (all(math.isfinite(one) and one >= 0 for one in weights) and any(weights) and len(pairs) <= MAX_SOURCES):
            raise Refusal(f"A Mix needs up to {MAX_SOURCES} sources with finite weights, none below 0 and one above.")
        if any(isinstance(source, Mix) for source, _ in pairs):
            raise Refusal("A Mix cannot hold a Mix. Give all sources in one, with the products of their weights.")
        self._sources = [Source(source, weight) for source, weight in pairs]

    def __iter__(self) -> Iterator[Any]:
        """Source after source, unshuffled: to look at. A run has its own order."""
        for source in self._sources:
            data = source.dataset
            yield from data if source.shards is not None else (data[index] for index in range(len(data)))


class Source:
    """A stream of any kind, or in a Mix a map-style dataset."""

    def __init__(self, dataset: Any, weight: float = 1) -> None:
        self.dataset, self.cannot_be_split = dataset, False
        self.shards: Sequence[Any] | None = None
        self.read: Callable[[int, int], Iterable[Any]]  # a shard's number, and the epoch
        buffer = 0
        if isinstance(dataset, Stream):
            self.shards, buffer = dataset._shards, dataset._shuffle_buffer
            self.read = lambda number, _: dataset._read(dataset._shards[number])
        elif is_stream(dataset):
            self.shards = range(_hugging_face_shards(dataset))
            self.read, self.cannot_be_split = (
                functools.partial(_read_part, dataset, len(self.shards)),
                len(self.shards) == 1,
            )
        count, samples = (None, dataset_length(dataset)) if self.shards is None else (len(self.shards), None)
        self.shape = SourceShape(shards=count, samples=samples, shuffle_buffer=buffer, weight=weight)

    def name_of(self, number: int) -> str:
        """For a message."""
        assert self.shards is not None
        if isinstance(self.dataset, Stream):
            return f"shard {number} ({str(self.shards[number])[:200]!r})"
        return f"shard {number} of the {type(self.dataset).__name__}"


def is_stream(dataset: Any) -> bool:
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        raise Refusal("An iterator can be read only once. Give Stream([None], read) a function that makes it.")
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    can_iterate = isinstance(dataset, Iterable) and not isinstance(dataset, DataLoader | set | frozenset)
    return isinstance(dataset, IterableDataset) or (can_iterate and not is_indexed)


def sources_of(dataset: Any) -> list[Source]:
    return dataset._sources if isinstance(dataset, Mix) else [Source(dataset)]


def _hugging_face_shards(dataset: Any) -> int:
    """1 for anything that is not known to give the same samples in parts."""
    if not type(dataset).__module__.startswith("datasets.") or not hasattr(dataset, "_ex_iterable"):
        return 1
    if getattr(dataset, "_distributed", None):
        raise Refusal("Leave out split_dataset_by_node: Steadystep shares each step's samples out itself.")
    stage = dataset._ex_iterable
    while stage is not None:
        counts_rows = getattr(stage, "with_indices", False) or getattr(stage, "drop_last_batch", False)
        if counts_rows or hasattr(stage, "ex_iterables") or type(stage).__name__.startswith(_OF_THE_WHOLE):
            return 1
        stage = getattr(stage, "ex_iterable", None)
    return max(1, int(dataset.num_shards))


def _read_part(dataset: Any, parts: int, number: int, epoch: int) -> Iterable[Any]:
    part: Iterable[Any] = dataset.shard(parts, number) if parts > 1 else dataset
    if hasattr(part, "set_epoch"):
        part.set_epoch(epoch - 1)
    return part
