"""Shares the nodes out: each job's minimum or nothing, then what is left, to the oldest first."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from steadystep_operator.allocation.eligibility import exclusion
from steadystep_operator.allocation.snapshot import Grant, Node, Request, Resources


@dataclass
class _Share:
    """A grant in the making."""

    request: Request
    additions: list[str] = field(default_factory=list)
    admitted: bool = True
    shortfall: str | None = None

    @property
    def size(self) -> int:
        return len(self.request.held) + len(self.additions)


def allocate(nodes: Sequence[Node], requests: Iterable[Request]) -> dict[str, Grant]:
    """Nothing is taken from one job for another, and no replica is moved."""
    cluster = _Cluster(nodes)
    # A job that has lost replicas is mended before a new one starts.
    shares = [_Share(request) for request in sorted(requests, key=lambda r: (not r.held, r.created, r.key))]
    for share in shares:
        _admit(share, cluster)
    for share in sorted(shares, key=lambda share: (share.request.created, share.request.key)):
        if share.admitted:
            _grow(share, cluster)
    return {share.request.key: _grant(share) for share in shares}


def _admit(share: _Share, cluster: "_Cluster") -> None:
    request = share.request
    missing = request.minimum - share.size
    if request.wanted < request.minimum:
        share.admitted = False
    elif missing > 0:
        # Chosen as for the full size, so that the rest can go beside the minimum.
        found = cluster.choose(share)
        # Room that its own departing pods will free is worth waiting for, where giving up would stop a group.
        returning = sum(cluster.is_eligible(name, request) for name in request.releasing) if request.held else 0
        if len(found) + returning >= missing:
            cluster.take(share, found[:missing])
        else:
            share.admitted = False
            share.shortfall = (
                f"needs at least {_count(request.minimum, 'replica')}, "
                f"and there is room for {share.size + len(found)}: {cluster.explain(request, found)}"
            )


def _grow(share: _Share, cluster: "_Cluster") -> None:
    request = share.request
    if share.size < request.wanted:
        cluster.take(share, cluster.choose(share))
    if share.size < request.wanted:
        share.shortfall = f"wants {_count(request.wanted, 'replica')}, has {share.size}: {cluster.explain(request, [])}"


def _grant(share: _Share) -> Grant:
    request = share.request
    if not share.admitted:
        return Grant(0 if request.pausable else len(request.held), shortfall=share.shortfall)
    size = max(request.minimum, min(share.size, request.wanted))
    return Grant(size, tuple(share.additions), share.shortfall)


class _Cluster:
    """What is still free, as one allocation goes on."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = {node.name: node for node in sorted(nodes, key=lambda node: node.name)}
        self._free = {node.name: Counter(node.free) for node in nodes}

    def is_eligible(self, name: str, request: Request) -> bool:
        return name in self._nodes and exclusion(self._nodes[name], request.constraints) is None

    def choose(self, share: _Share) -> list[str]:
        """Nodes for as many of the missing replicas as fit: the job's own nodes, then as few others as can be."""
        request = share.request
        room = {
            name: count
            for name in self._nodes
            if (count := _room(self._free[name], request.needs, request.wanted)) and self.is_eligible(name, request)
        }
        own = [name for name, _ in Counter([*request.held, *share.additions]).most_common() if name in room]
        chosen: list[str] = []
        while room and (missing := request.wanted - share.size - len(chosen)) > 0:
            name = own.pop(0) if own else _best_fit(room, missing)
            chosen += [name] * min(missing, room.pop(name))
        return chosen

    def take(self, share: _Share, names: Sequence[str]) -> None:
        for name in names:
            self._free[name].subtract(share.request.needs)
        share.additions += names

    def explain(self, request: Request, supposed: Sequence[str]) -> str:
        """Why no node takes another replica, once the `supposed` ones are placed."""
        reasons: Counter[str] = Counter()
        placed = Counter(supposed)
        for name, node in self._nodes.items():
            free, replicas = self._free[name], placed[name] + 1
            lacking = [resource for resource, need in request.needs.items() if free[resource] < need * replicas]
            reasons[exclusion(node, request.constraints) or f"with too little free {' and '.join(lacking)}"] += 1
        counted = [f"{_count(count, 'node')} {reason}" for reason, count in sorted(reasons.items())]
        return ", ".join(counted) or "the cluster has no nodes"


def _room(free: Counter[str], needs: Resources, wanted: int) -> int:
    return max(0, min((free[resource] // need for resource, need in needs.items() if need), default=wanted))


def _best_fit(room: dict[str, int], missing: int) -> str:
    """The tightest node that takes them all, which leaves large gaps for large jobs; failing that, the roomiest."""
    return min(room, key=lambda name: (room[name] < missing, abs(room[name] - missing)))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
