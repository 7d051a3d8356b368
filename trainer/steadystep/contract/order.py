"""The data order and the seeds derived from a run's seed.

Stored runs depend on every constant here: nothing in this file may ever change its results.
"""

import hashlib
import math
import struct
from collections.abc import Iterable, Sequence

_MASK = 2**64 - 1
_ROUNDS = 8
_MIN_SIDE = 16  # a Feistel network over a smaller square mixes badly


def derive_seed(purpose: str, *numbers: int) -> int:
    """A 64-bit number that depends on its arguments alone."""
    text = ":".join(["steadystep", purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def sample_seed(seed: int, epoch: int, index: int) -> int:
    return derive_seed("sample", seed, epoch, index)


def micro_batch_seed(seed: int, step: int, offset: int) -> int:
    """For the micro-batch that starts at this offset into the step's samples."""
    return derive_seed("pass", seed, step, offset)


def update_seed(seed: int, step: int) -> int:
    """For the optimizer and the loop's body, which so draw the same numbers on every worker, at any size."""
    return derive_seed("update", seed, step)


class EpochOrder:
    """A permutation of range(samples) that is computed, not stored.

    A keyed Feistel network permutes the smallest square that holds the dataset. A result beyond the dataset goes
    through the network again until it falls inside.
    """

    def __init__(self, samples: int, seed: int, epoch: int) -> None:
        self._samples = samples
        self._side = max(_MIN_SIDE, math.isqrt(samples - 1) + 1)
        self._keys = [derive_seed("order", seed, epoch, turn) for turn in range(_ROUNDS)]

    def __getitem__(self, position: int) -> int:
        if not 0 <= position < self._samples:
            raise IndexError(f"position {position} is outside an epoch of {self._samples} samples")
        index = self._permute(position)
        while index >= self._samples:
            index = self._permute(index)
        return index

    def _permute(self, value: int) -> int:
        left, right = divmod(value, self._side)
        for key in self._keys:
            left, right = right, (left + mix(right ^ key)) % self._side
        return left * self._side + right


def shuffled(count: int, key: int) -> list[int]:
    """A permutation that is stored, which for a short one is quicker."""
    return sorted(range(count), key=lambda place: mix(mix(place) ^ key))


def data_digest(indexes: Iterable[int]) -> str:
    return hashlib.sha256(packed_indexes(list(indexes))).hexdigest()


def packed_indexes(indexes: Sequence[int]) -> bytes:
    """What a data digest is the SHA-256 of."""
    return struct.pack(f"<{len(indexes)}Q", *indexes)


def mix(value: int) -> int:
    """The SplitMix64 finalizer."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
