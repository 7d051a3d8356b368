"""Who sends the state to whom. A replica is sent one copy, and spreads it among its own workers."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

_MOST_SENDERS = 4  # to one receiver


@dataclass(frozen=True)
class Wave:
    """Receivers that are served at once."""

    source: int  # whose state it is
    senders: Mapping[int, Sequence[int]]  # by receiver: those that it draws the weights and the optimizer's state from
    copies: Mapping[int, int]  # by receiver: whom it has the rest from, which only the source and its receivers hold


def by_replica(ranks: Sequence[int]) -> list[list[int]]:
    return [list(own) for _, own in itertools.groupby(sorted(ranks), _replica_of)]


def waves(source: int, holders: Sequence[int], receivers: Sequence[int]) -> Iterator[Wave]:
    """Each helps to serve the next, or one worker would have to send to hundreds."""
    holders, replicas = list(holders), by_replica(receivers)
    waiting = [first for first, *_ in replicas]
    while waiting:
        now, waiting, lanes = waiting[: len(holders) + 1], waiting[len(holders) + 1 :], min(_MOST_SENDERS, len(holders))
        senders = {
            receiver: [holders[(turn * lanes + lane) % len(holders)] for lane in range(lanes)]
            for turn, receiver in enumerate(now)
        }
        yield Wave(source, senders, dict.fromkeys(now, source))
        holders += now
    if neighbours := {other: first for first, *others in replicas for other in others}:
        yield Wave(source, {other: [first] for other, first in neighbours.items()}, neighbours)


def _replica_of(rank: int) -> int:
    return rank // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
