"""A stream's steps in one process, which is replaced at random by one that has only the saved state."""

import collections
import dataclasses
import pickle
import random
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.settings import Experiment
from steadystep.data import ByLength, Mix, Stream, Weighted
from steadystep.training.comm.group import Group
from steadystep.training.data.fetching import FetchRequest
from steadystep.training.data.streams import reading
from steadystep.training.data.streams.codec import decode, encode
from steadystep.training.data.training_data import TrainingData

pytestmark = pytest.mark.unit


class Reader:
    def __init__(self, dataset, batch, state=None, **more):
        data = TrainingData(dataset)
        experiment = Experiment(global_batch_size=batch, order=data.order, **(more or {"steps": 1000}))
        self.timeline, self.warnings = data.timeline(experiment, 0), []
        self.fetcher = data.fetcher(experiment, self.timeline, list)
        if state:
            self.timeline.load_state_dict(state)

    def lay_out(self, step, cuts=()):
        self.timeline.share(step, Group.alone(torch.device("cpu")), lambda *warning: self.warnings.append(warning))
        span = self.timeline.span(step)
        ends = sorted({0, span.size, *(min(cut, span.size) for cut in cuts)})
        parts = [FetchRequest.within(span, range(*pair)) for pair in zip(ends, ends[1:], strict=False)]  # noqa: RUF007
        return span.epoch, [sample for part in parts for sample in self.fetcher.in_training_order(part).batch]

    def steps(self, first, last):
        for step in range(first, last + 1):
            yield self.lay_out(step)
            self.timeline.commit()


def numbered(lengths, buffer=0, name=""):
    """Its reader draws random numbers, as one that crops or masks does."""
    return Stream(
        range(len(lengths)), lambda shard: ((name, shard, n, random.random()) for n in range(lengths[shard])), buffer
    )


LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=24).filter(any)
EVENTS = st.lists(st.tuples(st.sampled_from(["step", "resume", "kill", "go back"]), st.sets(st.integers(0, 9))))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(LENGTHS, st.integers(0, 60)), min_size=1, max_size=3), st.integers(1, 9), EVENTS)
def test_any_faults_and_cuts_give_a_fixed_runs_samples(sources, batch, events):
    streams = [numbered(*source, name) for name, source in enumerate(sources)]
    dataset = Mix(zip(streams, (3, 1, 2), strict=False)) if streams[1:] else streams[0]
    fixed, reader = list(Reader(dataset, batch).steps(1, len(events) + 1)), Reader(dataset, batch)
    states = [reader.timeline.state_dict()]
    for event, cuts in events:
        assert reader.lay_out(len(states), cuts) == fixed[len(states) - 1]
        if event in ("step", "resume"):
            reader.timeline.commit()
            states.append(reader.timeline.state_dict())
        if event == "go back":
            del states[len(states) // 2 + 1 :]
            reader.timeline.load_state_dict(states[-1])
        elif event != "step":
            reader = Reader(dataset, batch, states[-1])
        assert not reader.warnings


@settings(max_examples=40, derandomize=True, deadline=None)
@given(LENGTHS, st.integers(0, 60), st.integers(1, 9), st.integers(0, 99))
def test_each_sample_comes_once_in_an_epoch(lengths, buffer, batch, seed):
    steps = -(-sum(lengths) // batch)
    *made, (_, beyond) = Reader(numbered(lengths, buffer), batch, epochs=2, seed=seed).steps(1, 2 * steps + 1)
    seen = Counter((epoch, *sample[1:3]) for epoch, samples in made for sample in samples)
    assert seen == {(e, shard, n): 1 for e in (1, 2) for shard, length in enumerate(lengths) for n in range(length)}
    assert beyond == []


def test_a_read_that_fails_is_tried_again_and_then_names_its_shard(monkeypatch):
    monkeypatch.setattr(reading, "_RESTS", (0, 0, 0))
    tries = Counter()

    def read(shard):
        tries[shard] += 1
        for number in range(10):
            if number == 4 and (shard == "broken.gz" or tries[shard] < 3):
                raise ConnectionResetError("by the store")
            yield number

    assert next(Reader(Stream(["shaky.gz"], read), 10).steps(1, 1)) == (1, list(range(10)))
    with pytest.raises(RuntimeError, match=r"4 tries to read shard 0 \('broken.gz'\) have failed after 4 samples"):
        next(Reader(Stream(["broken.gz"], read), 10).steps(1, 1))


def test_a_stream_that_can_be_read_only_once_is_refused(monkeypatch):
    monkeypatch.setattr(reading, "_RESTS", (0, 0, 0))

    def once(lines):
        return Reader(Stream([iter(lines)], lambda file: map(int, file)), 10)

    with pytest.raises(ValueError, match="was read twice, and gave other samples"):
        once("123456789").fetcher.for_probe(range(4))
    for lines in ("123x456789", "123x4"):
        with pytest.raises(ValueError, match=r"failed after 3 samples: ValueError.* The next try gave other samples"):
            once(lines).lay_out(1)


@pytest.mark.parametrize("buffer", [0, 8])
def test_an_open_shard_that_now_ends_before_its_place_is_refused(buffer):
    list((reader := Reader(numbered([200], buffer), 4)).steps(1, 4))

    with pytest.raises(ValueError, match="now ends before the place"):
        Reader(numbered([5], buffer), 4, reader.timeline.state_dict()).lay_out(5)


def test_a_file_that_has_changed_is_named_even_if_it_is_not_open(tmp_path):
    paths = [tmp_path / f"{number}.txt" for number in range(40)]
    for path in paths:
        path.write_text("abc")
    reader = Reader(stream := Stream(paths, lambda path: [(path, letter) for letter in path.read_text()]), 2)
    ((_, samples),) = reader.steps(1, 1)
    later = next(path for path in paths if path not in dict(samples))
    later.write_text("abd")

    list((resumed := Reader(stream, 2, reader.timeline.state_dict())).steps(2, 2))
    ((reason, message),) = resumed.warnings
    assert (reason, message.count(".txt"), str(later) in message) == ("ShardChanged", 1, True)


@pytest.mark.parametrize(
    ("change", "is_split"),
    [
        (lambda rows: rows.map(lambda row: {"n": -row["n"]}).filter(lambda row: row["n"] % 5), True),
        (lambda rows: rows.shuffle(seed=3, buffer_size=8), None),
        (lambda rows: rows.take(17), False),
        (lambda rows: rows.filter(lambda row, index: index < 13, with_indices=True), False),
        (lambda rows: rows.map(lambda batch: batch, batched=True, batch_size=6, drop_last_batch=True), False),
        (lambda rows: rows.skip(7), False),
        (lambda rows: datasets.interleave_datasets([rows, rows.take(9)]), False),
        (lambda rows: datasets.concatenate_datasets([rows, rows.take(9)]), False),
    ],
)
def test_a_hugging_face_stream_gives_what_it_gives_alone_and_resumes_exactly(change, is_split):
    dataset = change(datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=5))
    expected = sorted(row["n"] for row in dataset)
    fixed = list((first := Reader(dataset, 4)).steps(1, 24))
    assert sorted(row["n"] for epoch, rows in fixed if epoch == 1 for row in rows) == expected
    assert is_split in (None, not first.warnings)

    list((reader := Reader(dataset, 4)).steps(1, 13))
    assert list(Reader(dataset, 4, reader.timeline.state_dict()).steps(14, 24)) == fixed[13:]


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Example:
    text: str


def test_a_sample_arrives_as_it_was_and_can_call_nothing():
    plain = {"text": "é", "pair": Pair(1, [2.5, None]), "own": Example("a"), "scalar": np.int16(3), "bytes": b"\0"}
    assert decode(encode(plain)) == plain
    for tensor in (torch.arange(6).view(2, 3).T, torch.ones((), dtype=torch.bfloat16), torch.empty(0, 2)):
        torch.testing.assert_close(decode(encode(tensor)), tensor)
    np.testing.assert_array_equal(decode(encode(np.eye(3)[::2])), np.eye(3)[::2], strict=True)
    with pytest.raises(ValueError, match="holds a function, which cannot be sent"):
        encode([lambda: 0])
    with pytest.raises(pickle.UnpicklingError, match="has no place in a sample"):
        decode(pickle.dumps(print))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stream("shards/*.gz", open), "shards must be a list"),
        (lambda: Stream([], open), "needs from 1 to"),
        (lambda: Stream([1], iter, shuffle_buffer=-1), "shuffle_buffer must be"),
        (lambda: Mix([([1], -1)]), "none below 0"),
        (lambda: Mix([[1, 2, 3]]), r"\(source, weight\) pairs"),
        (lambda: TrainingData([1, 2], Weighted([1])), "has 1 values, but the dataset has 2"),
        (lambda: TrainingData(numbered([1]), ByLength([1])), "order is for a map-style dataset"),
        (lambda: Weighted([float("nan")]), "one finite number for each sample"),
        (lambda: Reader(Mix([([1], 1)]), 1, epochs=1), "a Mix has no epochs"),
        (lambda: Reader(numbered([0, 0]), 1).lay_out(1), "the stream is empty"),
        (lambda: TrainingData(datasets.IterableDatasetDict(train=None)), "dict of train. Pass one"),
        (lambda: list(Reader(numbered([3]), 2, epochs=1, samples=5).steps(1, 3)), "is 5, but epoch 1 .* has 3"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
