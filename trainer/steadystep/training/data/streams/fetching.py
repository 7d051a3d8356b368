"""Makes micro-batches of a stream's samples."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from steadystep.contract.data.streams import Pick, ShardKey
from steadystep.contract.order import derive_seed
from steadystep.training.base.errors import Refusal
from steadystep.training.data.fetching import Collate, Fetcher, FetchRequest, MicroBatch
from steadystep.training.data.seeding import seed_generators
from steadystep.training.data.streams.codec import decode
from steadystep.training.data.streams.reading import MUST_REPEAT, ShardReader
from steadystep.training.data.streams.sources import Source
from steadystep.training.data.streams.timeline import StreamTimeline

Picked = tuple[Pick, bytes | None]  # a map-style source's sample is read by the worker that needs it


class StreamFetcher(Fetcher):
    def __init__(self, dataset: Any, collate: Collate | None, seed: int, timeline: StreamTimeline) -> None:
        super().__init__(dataset, collate, seed)
        self._timeline = timeline
        self._indexed = [Fetcher(source.dataset, None, seed) for source in timeline.sources]
        self._first: list[Picked] = []
        self._repeats = False

    def in_training_order(self, request: FetchRequest) -> MicroBatch:
        return batch_of(self, self._timeline.picks(request.positions), self._indexed, self._seed)

    def for_probe(self, positions: range) -> MicroBatch:
        """The first samples of each source in turn, as this worker reads them."""
        if len(self._first) < positions.stop:
            self._first = self._read_first(positions.stop)
            if not self._repeats:
                self._check_repeats(self._read_first(positions.stop))
        return batch_of(self, self._first[positions.start : positions.stop], self._indexed, self._seed)

    def forget_probe(self) -> None:
        self._first = []

    def _read_first(self, count: int) -> list[Picked]:
        sources = self._timeline.sources
        readers = [in_shard_order(sources, n, self._seed, 1) for n, one in enumerate(sources) if one.shape.weight]
        return list(itertools.islice((one for turn in itertools.zip_longest(*readers) for one in turn if one), count))

    def _check_repeats(self, again: list[Picked]) -> None:
        """A stream that can be read only once would lose to the probe what it has read."""
        for first, second in itertools.zip_longest(self._first, again):
            if first != second:
                key = (first or second)[0].key
                name = self._timeline.sources[key.source].name_of(key.shard)
                raise Refusal(f"The stream's {name} was read twice, and gave other samples. {MUST_REPEAT}")
        self._repeats = True


def batch_of(fetcher: Fetcher, picked: list[Picked], indexed: list[Fetcher], seed: int) -> MicroBatch:
    if not picked:
        return MicroBatch([], None, 0)
    samples = [
        indexed[pick.key.source].sample(pick.offset, pick.key.epoch) if data is None else decode(data)
        for pick, data in picked
    ]
    seed_generators(derive_seed("collate", seed, picked[0][0].key.epoch, picked[0][0].number))
    return fetcher.collated([pick.number for pick, _ in picked], samples)


def in_shard_order(sources: Sequence[Source], number: int, seed: int, epoch: int, chunk: int = 1) -> Iterator[Picked]:
    """All samples of one source, unshuffled, read in this process."""
    source = sources[number]
    if source.shards is None:
        yield from ((Pick(ShardKey(number, epoch, 0), index), None) for index in range(source.shape.samples or 0))
    for shard in range(source.shape.shards or 0):
        key, reader = ShardKey(number, epoch, shard), ShardReader(sources, seed)
        for start in itertools.count(0, chunk):
            found = reader.read(key, start, start + chunk)
            yield from ((Pick(key, offset), data) for offset, (data, _) in enumerate(found.samples, start))
            if found.length is not None:
                break
