"""The exchange that ends a step."""

import functools
import hashlib
import math
import operator
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from pydantic import BaseModel, ConfigDict

from steadystep.contract.order import packed_indexes
from steadystep.training.comm.group import Group

Sum = tuple[float, float]  # a sum, and the count that it is over

_MOST_SUSPECTS = 128


class Readiness(IntEnum):
    """For the next generation, if its group is prepared ahead. The job is as ready as its least ready worker."""

    NONE = 0  # it is not prepared ahead
    WAITING = 1  # for the group to be made
    SENDING = 2  # its joiners are being preloaded
    READY = 3  # after this step


@dataclass(frozen=True)
class Ballot:
    """One worker's account of a step."""

    generation: int  # the newest that it has heard of
    stopping: bool
    seconds: float  # spent on its own micro-batches
    micro_sizes: Sequence[int]
    losses: Sequence[Sum]  # one for each micro-batch
    indexes: Sequence[int]
    digest: float = 0  # of this step's part of the state
    held_digest: int = 0  # of sharded state. Each tensor has two holders, so all of these must XOR to 0
    readiness: Readiness = Readiness.NONE
    tolerance: float = 0  # by which digests may differ, relative to their size
    non_finite: bool = False  # its loss, or the summed gradient
    suspects: Sequence[int] = ()  # the samples of its micro-batches whose loss is not finite
    second_try: bool = False  # at a step that was not finite
    saves: bool = False  # a checkpoint is due after this step
    unseated: bool = False  # it has no seat in the newest generation that it has heard of
    # The rest comes only from the library's own loop.
    out_of_memory: bool = False
    metrics: Mapping[str, Sequence[Sum]] = field(default_factory=dict)
    used: Sequence[bool] = ()  # for each trainable parameter, whether it got a gradient
    squares: Sequence[float] = ()  # if the noise is measured: each micro-batch's squared gradient norm over its count
    # The main worker's word holds for all: two kinds of device might not agree on these to the last bit.
    noise_scale: float | None = None
    next_batch: int = 0
    gradient_norm: float | None = None  # of the sum, as it stands before `prepare_update`


class Tally(BaseModel):
    """The job's account of a step. Whoever has it knows that every worker holds the whole gradient."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    generation: int  # the newest that all have heard of
    stopping: bool  # someone has been told to stop
    redo: bool
    world_size: int
    micro_batch_size: int
    accumulation_steps: int
    loss_sum: float
    count: float
    used: tuple[bool, ...]
    seconds: tuple[float, ...]  # by rank
    samples: int
    data_digest: str
    squares: float
    measured_passes: int
    noise_scale: float | None
    next_batch: int
    # With defaults, so that the summary of an older release's worker can be read, and that worker told why it differs.
    states_agree: bool = True
    non_finite: bool = False
    second_try: bool = False
    suspects: tuple[int, ...] = ()  # if it was not finite: indexes of samples that may be the cause
    saves: bool = False
    shrinks: bool = False
    metrics: dict[str, float] = {}
    readiness: Readiness = Readiness.NONE
    gradient_norm: float | None = None


class _Ballots(BaseModel):
    """Those of a run of ranks, taken together."""

    model_config = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")

    flags: set[str]  # the names of those of _FLAGS that any has set
    generations: tuple[int, int]  # the least and the greatest, like the digests
    readiness: Readiness
    held_digest: int
    micro_size: int
    micro_batches: int
    digests: tuple[float, float]
    unused: set[int]  # parameters that got a gradient on none
    # What grows with the number of workers is packed, and only joined on its way.
    seconds: bytes
    losses: bytes  # each micro-batch's own, so that their exact sum is the same however they were shared out
    metrics: dict[str, bytes]  # likewise
    indexes: bytes
    squares: float
    measured_passes: int
    suspects: list[int]
    noise_scale: float | None  # the first's, like those that follow
    next_batch: int
    gradient_norm: float | None


_FLAGS = ("stopping", "out_of_memory", "non_finite", "second_try", "saves", "unseated")


def hold_vote(group: Group, ballot: Ballot) -> Tally:
    own = _Ballots(
        flags={name for name in _FLAGS if getattr(ballot, name)},
        generations=(ballot.generation, ballot.generation),
        readiness=ballot.readiness,
        held_digest=ballot.held_digest,
        micro_size=max(ballot.micro_sizes, default=0),
        micro_batches=len(ballot.micro_sizes),
        digests=(ballot.digest, ballot.digest),
        unused={index for index, is_used in enumerate(ballot.used) if not is_used},
        seconds=_packed([round(ballot.seconds, 6)]),
        losses=_packed([value for loss in ballot.losses for value in loss]),
        metrics={name: _packed([value for one in sums for value in one]) for name, sums in ballot.metrics.items()},
        indexes=packed_indexes(ballot.indexes),
        squares=sum(ballot.squares),
        measured_passes=len(ballot.squares),
        suspects=list(ballot.suspects[:_MOST_SUSPECTS]),
        noise_scale=ballot.noise_scale,
        next_batch=ballot.next_batch,
        gradient_norm=ballot.gradient_norm,
    )
    return group.reduce(own, _merge, lambda everyone: _tally(everyone, len(ballot.used), ballot.tolerance), Tally)


def _merge(parts: Sequence[_Ballots]) -> _Ballots:
    names = dict.fromkeys(name for part in parts for name in part.metrics)
    return _Ballots(
        flags=set().union(*(part.flags for part in parts)),
        generations=(min(part.generations[0] for part in parts), max(part.generations[1] for part in parts)),
        readiness=min(part.readiness for part in parts),
        held_digest=functools.reduce(operator.xor, (part.held_digest for part in parts)),
        micro_size=max(part.micro_size for part in parts),
        micro_batches=max(part.micro_batches for part in parts),
        digests=(min(part.digests[0] for part in parts), max(part.digests[1] for part in parts)),
        unused=set.intersection(*(part.unused for part in parts)),
        seconds=b"".join(part.seconds for part in parts),
        losses=b"".join(part.losses for part in parts),
        metrics={name: b"".join(part.metrics.get(name, b"") for part in parts) for name in names},
        indexes=b"".join(part.indexes for part in parts),
        squares=sum(part.squares for part in parts),
        measured_passes=sum(part.measured_passes for part in parts),
        suspects=[one for part in parts for one in part.suspects][:_MOST_SUSPECTS],
        noise_scale=parts[0].noise_scale,
        next_batch=parts[0].next_batch,
        gradient_norm=parts[0].gradient_norm,
    )


def _tally(everyone: _Ballots, parameters: int, tolerance: float) -> Tally:
    losses, seconds = _unpacked(everyone.losses), _unpacked(everyone.seconds)
    non_finite = "non_finite" in everyone.flags
    return Tally(
        generation=everyone.generations[0],
        readiness=everyone.readiness if len(set(everyone.generations)) == 1 else Readiness.NONE,
        stopping="stopping" in everyone.flags,
        redo="out_of_memory" in everyone.flags,
        world_size=len(seconds),
        micro_batch_size=everyone.micro_size,
        accumulation_steps=everyone.micro_batches,
        loss_sum=_exact_sum(losses[::2]),
        count=math.fsum(losses[1::2]),
        used=tuple(index not in everyone.unused for index in range(parameters)),
        seconds=seconds,
        samples=len(everyone.indexes) // 8,
        data_digest=hashlib.sha256(everyone.indexes).hexdigest(),
        squares=everyone.squares,
        measured_passes=everyone.measured_passes,
        noise_scale=everyone.noise_scale,
        next_batch=everyone.next_batch,
        states_agree=digests_agree(everyone.digests, tolerance) and not everyone.held_digest,
        non_finite=non_finite,
        second_try="second_try" in everyone.flags,
        suspects=_suspects(everyone) if non_finite else (),
        saves="saves" in everyone.flags,
        shrinks="unseated" in everyone.flags,
        metrics={name: mean_of(_unpacked(packed)) for name, packed in everyone.metrics.items()},
        gradient_norm=everyone.gradient_norm,
    )


def _suspects(everyone: _Ballots) -> tuple[int, ...]:
    """If only the gradient shows it, any sample may be the cause."""
    return tuple(everyone.suspects) or _unpacked(everyone.indexes[: 8 * _MOST_SUSPECTS], "Q")


def _packed(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}d", *values)


def _unpacked(data: bytes, kind: str = "d") -> tuple[Any, ...]:
    return struct.unpack(f"<{len(data) // 8}{kind}", data)


def digests_agree(digests: Sequence[float], tolerance: float) -> bool:
    return max(digests) - min(digests) <= tolerance * max(digests)


def mean_of(sums_and_counts: Sequence[float]) -> float:
    """They come by turns."""
    count = math.fsum(sums_and_counts[1::2])
    return _exact_sum(sums_and_counts[::2]) / count if count else math.nan


def _exact_sum(values: Sequence[float]) -> float:
    """Rounded once, so the order of the terms does not matter."""
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):
        return sum(values)  # a diverged loss: infinite or NaN in any order
