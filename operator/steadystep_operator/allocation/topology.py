"""Which nodes are near which, and where a number of replicas lie closest together."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from steadystep_operator.allocation.snapshot import HOST, Node

Counts = NDArray[np.int64]  # one number for each node, or a list of node numbers
Mask = NDArray[np.bool_]

_LEVEL_BITS = 12  # holds a job's replicas


class Topology:
    """Nodes are known by their number. Levels go from the widest domains to single hosts."""

    def __init__(self, nodes: Sequence[Node], keys: Sequence[str]) -> None:
        self._keys = [*keys, HOST]
        self._labelled = [np.array([key in node.labels for node in nodes], dtype=bool) for key in keys]
        self._labelled.append(np.ones(len(nodes), dtype=bool))
        # A domain is named by its whole path: two zones may each have a rack "1".
        paths = [(*(node.labels.get(key, "") for key in keys), node.name) for node in nodes]
        self._domain_lists = [_numbered([path[:depth] for path in paths]) for depth in range(1, len(self._keys) + 1)]
        self._domains = [np.array(domains, dtype=np.int64) for domains in self._domain_lists]

    def domains(self, key: str, room: Counts, enough: int) -> Iterator[Mask]:
        """The key's domains: first the tightest with room enough, and then the roomiest of the others."""
        if key not in self._keys:
            return
        level = self._keys.index(key)
        domains, labelled = self._domains[level], self._labelled[level]
        sums = np.bincount(domains, weights=room * labelled)
        for domain in np.lexsort((np.abs(sums - enough), sums < enough)):
            if (mask := (domains == domain) & labelled).any():
                yield mask

    def domain_of(self, key: str, node: int) -> Mask:
        if key not in self._keys:
            return np.zeros_like(self._labelled[-1])
        level = self._keys.index(key)
        mask: Mask = (self._domains[level] == self._domains[level][node]) & self._labelled[level]
        return mask

    def closeness(self, placed: Sequence[int]) -> Counts:
        """For each node, a rank of how many of these replicas share its zone, then its rack, and so on."""
        total = np.zeros(len(self._domains[0]), dtype=np.int64)
        for domains in self._domains:
            total = (total << _LEVEL_BITS) + np.bincount(domains[list(placed)], minlength=len(domains))[domains]
        return total

    def farthest_first(self, placed: Sequence[int]) -> list[int]:
        """A job's nodes, each once. Among equals, the one that it came to last is first."""
        counts = [Counter(domains[node] for node in placed) for domains in self._domain_lists]
        levels = list(zip(counts, self._domain_lists, strict=True))
        newest_first = list(dict.fromkeys(placed))[::-1]
        return sorted(newest_first, key=lambda node: [count[domains[node]] for count, domains in levels])

    def choose(self, placed: Sequence[int], count: int, room: Counts, spare: Counts) -> list[int]:
        """A node for each of up to `count` more replicas, near the `placed` ones. `spare` ranks hosts for packing."""
        open_nodes, chosen = np.flatnonzero(room), list[int]()
        while len(open_nodes) and len(chosen) < count:
            nearest = np.ones(len(open_nodes), dtype=bool)
            if placed:
                closeness = self.closeness([*placed, *chosen])[open_nodes]
                nearest = closeness == closeness.max()
            chosen += self._pack(open_nodes[nearest], count - len(chosen), room, spare, level=0)
            open_nodes = open_nodes[~nearest]
        return chosen

    def _pack(self, nodes: Counts, count: int, room: Counts, spare: Counts, level: int) -> list[int]:
        """In the smallest domain that holds them all, the tightest of its kind, so that large gaps stay whole."""
        chosen: list[int] = []
        while len(nodes) and (missing := count - len(chosen)):
            own_room = room[nodes]
            if len(hosts := nodes[own_room >= missing]):
                return chosen + [int(hosts[np.argmin(spare[hosts])])] * missing
            for depth in range(len(self._domains) - 2, level - 1, -1):
                domains = self._domains[depth][nodes]
                sums = np.bincount(domains, weights=own_room)
                if sums.max() >= missing:
                    inside = domains == np.argmin(np.where(sums >= missing, sums, np.inf))
                    return chosen + self._pack(nodes[inside], missing, room, spare, depth + 1)
            # No domain holds them: fill the roomiest, and look again for the rest.
            domains = self._domains[level][nodes]
            inside = domains == np.argmax(np.bincount(domains, weights=own_room))
            chosen += np.repeat(nodes[inside], own_room[inside]).tolist()
            nodes = nodes[~inside]
        return chosen


def _numbered(names: Sequence[tuple[str, ...]]) -> list[int]:
    numbers: dict[tuple[str, ...], int] = {}
    return [numbers.setdefault(name, len(numbers)) for name in names]
