"""What is free on each node. Kept up pod by pod, so that an allocation need not go through them all."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from steadystep_operator.allocation.snapshot import HOST_PORT, Node, Resources
from steadystep_operator.kube.capacity.device_usage import ByNode, DeviceUsage
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.objects.nodes import StoredNode
from steadystep_operator.kube.objects.pods import PodUsage

STEADY_SECONDS = 120  # for which a node that has come back must stay ready before jobs grow onto it


class NodeUsage:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._used = defaultdict[str, Counter[str]](Counter)
        self._known: dict[str, Node] = {}  # of the nodes that have not changed since they were last asked for
        self._device_usage = DeviceUsage(cache)
        self._devices: tuple[ByNode, ByNode] | None = None
        self._fallen: set[str] = set()
        self._steady_at: dict[str, float] = {}
        for pod in cache.pods.values():
            self.move(None, pod.usage)
        for node in cache.nodes.values():
            self.note(None, node, now=0)

    @property
    def next_change(self) -> float | None:
        return min(self._steady_at.values(), default=None)

    def move(self, old: PodUsage | None, new: PodUsage | None) -> None:
        if old:
            self._used[old.node] -= Counter(old.needs)
            if not self._used[old.node]:
                del self._used[old.node]
            self._known.pop(old.node, None)
        if new:
            self._used[new.node].update(new.needs)
            self._known.pop(new.node, None)

    def devices_changed(self) -> None:
        self._devices = None
        self._known.clear()

    def note(self, old: StoredNode | None, new: StoredNode | None, now: float) -> None:
        for stored in filter(None, (old, new)):
            self._known.pop(stored.empty.name, None)
        if old and not new:
            self._fallen.discard(old.uid)
            self._steady_at.pop(old.empty.name, None)
        elif old and new and old.empty.ready and not new.empty.ready:
            self._fallen.add(new.uid)
        elif new and new.empty.ready and new.uid in self._fallen:
            self._fallen.remove(new.uid)
            self._steady_at[new.empty.name] = now + STEADY_SECONDS
        elif new and new.returned and not (old and old.returned == new.returned):
            self._steady_at[new.empty.name] = new.returned + STEADY_SECONDS  # while nobody was watching

    def nodes(self, expected: Iterable[PodUsage], now: float) -> list[Node]:
        for name in [name for name, moment in self._steady_at.items() if moment <= now]:
            del self._steady_at[name]
            self._known.pop(name, None)
        nodes = {stored.empty.name: self._node(stored.empty) for stored in self._cache.named_nodes()}
        for usage in expected:
            if node := nodes.get(usage.node):
                nodes[node.name] = replace(node, free=_less(node.free, usage.needs))
        return list(nodes.values())

    def free(self, resource: str) -> int:
        """On the nodes that take new pods."""
        nodes = (self._node(stored.empty) for stored in self._cache.named_nodes())
        return sum(max(0, node.free.get(resource, 0)) for node in nodes if node.ready and not node.cordoned)

    def _node(self, empty: Node) -> Node:
        if empty.name not in self._known:
            self._devices = self._devices or self._device_usage.count()
            offered, taken = (counts.get(empty.name, Counter()) for counts in self._devices)
            capacity = {**empty.capacity, **offered} if offered else empty.capacity
            free = _less(capacity, self._used.get(empty.name, Counter()) + taken)
            self._known[empty.name] = replace(
                empty, free=free, capacity=capacity, steady=empty.name not in self._steady_at
            )
        return self._known[empty.name]


def _less(amounts: Resources, used: Resources) -> Resources:
    ports = {name: 0 for name in used if name.startswith(HOST_PORT)}
    return {name: amount - used.get(name, 0) for name, amount in amounts.items()} | ports
