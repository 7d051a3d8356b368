"""What a script trains on, of whichever kind, and the timeline and the fetcher that go with it."""

from array import array
from typing import Any

from steadystep.contract.settings import DataOrder, Experiment
from steadystep.contract.timeline import Timeline
from steadystep.training.base.errors import Refusal
from steadystep.training.base.validation import dataset_length
from steadystep.training.data.fetching import Collate, Fetcher
from steadystep.training.data.orders import Order
from steadystep.training.data.streams.fetching import StreamFetcher
from steadystep.training.data.streams.sources import Mix, is_stream, sources_of
from steadystep.training.data.streams.timeline import StreamTimeline

_READERS = 4  # processes, unless the script says otherwise


class TrainingData:
    def __init__(self, dataset: Any, order: Order | None = None) -> None:
        self.dataset, self._sources = dataset, sources_of(dataset) if is_stream(dataset) else None
        self.order: DataOrder | None = None
        self.samples: int | None = None  # in an epoch, if that can be told
        self.values = array("q")
        if order is not None and not isinstance(order, Order):
            raise Refusal(
                f"order must be ByLength, Weighted or Sequential of steadystep.data, not {type(order).__name__}."
            )
        if self._sources and order:
            raise Refusal("order is for a map-style dataset. A stream has its shuffle_buffer, and a Mix its weights.")
        if self._sources:
            shapes = tuple(source.shape for source in self._sources)
            self.order = DataOrder(kind="Mix" if isinstance(dataset, Mix) else "Stream", sources=shapes)
        elif order:
            (self.order, self.samples), self.values = order._describe(dataset_length(dataset)), order._values
        else:
            self.samples = dataset_length(dataset)

    def timeline(self, experiment: Experiment, loader_workers: int | None) -> Timeline:
        if self._sources:
            return StreamTimeline(experiment, self._sources, _READERS if loader_workers is None else loader_workers)
        assert self.samples is not None
        return Timeline(experiment, self.samples)

    def fetcher(self, experiment: Experiment, timeline: Timeline, collate: Collate | None) -> Fetcher:
        if isinstance(timeline, StreamTimeline):
            return StreamFetcher(self.dataset, collate, experiment.seed, timeline)
        return Fetcher(self.dataset, collate, experiment.seed, (experiment, self.values))
