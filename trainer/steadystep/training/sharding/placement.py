"""Which two workers hold each parameter's optimizer state. Pure, so all workers work out the same."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from steadystep.contract.memory import HOLDERS

Holders = tuple[int, ...]  # ranks

_EVEN_ENOUGH = 1.05


class Host(NamedTuple):
    """What a worker would be lost with."""

    node: int
    replica: int

    def distance(self, other: "Host") -> int:
        return 2 if self.node != other.node else int(self.replica != other.replica)


class Placement:
    """Begins with the present holders that have a host. It adds others until each parameter has two, far apart."""

    def __init__(self, sizes: Sequence[int], present: Sequence[Holders], hosts: Mapping[int, Host]) -> None:
        self._sizes, self._hosts = sizes, hosts
        self._reach = {rank: max(map(host.distance, hosts.values())) for rank, host in hosts.items()}
        self._largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
        self._holders = [self._worth_keeping([rank for rank in own if rank in hosts]) for own in present]
        self.loads = dict.fromkeys(hosts, 0)
        self._shared: Counter[frozenset[int]] = Counter()  # by pair
        for index in self._largest_first:
            self._count(index, 1)
        for index in self._largest_first:
            while len(own := self._holders[index]) < min(HOLDERS, len(hosts)):
                self._replace(index, (*own, self._least_loaded_beside(own)))

    @property
    def holders(self) -> list[Holders]:
        """The first of each sums the gradient and sends the weights. That work is shared out too."""
        work, ordered = dict.fromkeys(self._hosts, 0), list(self._holders)
        for index in self._largest_first:
            ordered[index] = tuple(sorted(ordered[index], key=lambda rank: (work[rank], rank)))
            work[ordered[index][0]] += self._sizes[index]
        return ordered

    def even_out(self, budget: float) -> bool:
        """Moves so much, or one parameter more, and of each only one copy. False if nothing was worth moving."""
        moved, fair = 0, _EVEN_ENOUGH * sum(self.loads.values()) / len(self.loads)
        for index in self._largest_first:
            if moved >= budget:
                break
            giver, *staying = sorted(self._holders[index], key=lambda rank: (-self.loads[rank], rank))
            if self.loads[giver] > fair and (size := self._sizes[index]):
                taker = self._least_loaded_beside(staying)
                if self.loads[taker] + size < self.loads[giver]:
                    self._replace(index, (*staying, taker))
                    moved += size
        return moved > 0

    def _worth_keeping(self, ranks: Sequence[int]) -> Holders:
        partners = [rank for rank in ranks[1:] if self._is_far(ranks[0], rank)]
        return (*ranks[:1], *partners[:1])

    def _is_far(self, rank: int, other: int) -> bool:
        return other != rank and self._hosts[rank].distance(self._hosts[other]) == self._reach[rank]

    def _least_loaded_beside(self, ranks: Sequence[int]) -> int:
        """What two share already counts twice, so that a lost worker's parts come back from many."""
        candidates = (other for other in self._hosts if all(self._is_far(rank, other) for rank in ranks))
        return min(candidates, key=lambda one: (self.loads[one] + self._shared[frozenset((*ranks, one))], one))

    def _replace(self, index: int, holders: Holders) -> None:
        self._count(index, -1)
        self._holders[index] = holders
        self._count(index, 1)

    def _count(self, index: int, sign: int) -> None:
        own, size = self._holders[index], sign * self._sizes[index]
        for rank in own:
            self.loads[rank] += size
        if len(own) == HOLDERS:
            self._shared[frozenset(own)] += size
