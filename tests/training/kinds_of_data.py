"""The numbers below `samples` as a stream, a mixture or in an order. Each gives the dataset and the `order`."""

import itertools

from torch.utils.data import IterableDataset

from steadystep.data import ByLength, Mix, Sequential, Stream, Weighted


def shards_of(numbers):
    """Of unequal lengths, and one is empty."""
    ends = [len(numbers) * percent // 100 for percent in (0, 4, 4, 50, 52, 80, 100)]
    return [numbers[start:end] for start, end in itertools.pairwise(ends)]


class Whole(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


def mixture(samples):
    third = samples // 3
    streams = Stream(shards_of(range(third)), iter, shuffle_buffer=12), Stream([range(third, 2 * third)], iter)
    return Mix([(streams[0], 0.6), (streams[1], 0.1), (list(range(2 * third, samples)), 0.3)]), None


DATA = {
    "stream": lambda samples: (Stream(shards_of(range(samples)), iter, shuffle_buffer=20), None),
    "whole": lambda samples: (Whole(range(samples)), None),
    "mixture": mixture,
    "sequential": lambda samples: (list(range(samples)), Sequential()),
    "weighted": lambda samples: (list(range(samples)), Weighted([index % 3 for index in range(samples)])),
    "by length": lambda samples: (list(range(samples)), ByLength([index * 7 % 23 for index in range(samples)])),
}
