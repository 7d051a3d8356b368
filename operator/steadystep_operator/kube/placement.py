"""Keeps every job's request, and runs the allocator again whenever they or the cluster have changed."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.snapshot import Grant, Node, Request
from steadystep_operator.kube.cache import Cache
from steadystep_operator.kube.pods import Pod


class Placement:
    def __init__(self, cache: Cache, wake: Callable[[str], None]) -> None:
        self._cache = cache
        self._wake = wake
        self._requests: dict[str, Request] = {}
        self._expected: dict[str, Mapping[str, str]] = {}  # by job: the node of each pod that is being created
        self._grants: dict[str, Grant] = {}
        self._stale = False
        cache.nodes.listeners.append(self._on_node)
        cache.pods.listeners.append(self._on_pod)

    def close(self) -> None:
        self._cache.nodes.listeners.remove(self._on_node)
        self._cache.pods.listeners.remove(self._on_pod)

    def submit(self, request: Request) -> None:
        if self._expected.pop(request.key, None) or self._requests.get(request.key) != request:
            self._requests[request.key] = request
            self._invalidate()

    def withdraw(self, key: str) -> None:
        self._expected.pop(key, None)
        if self._requests.pop(key, None):
            self._invalidate()

    def expect(self, key: str, nodes: Mapping[str, str]) -> None:
        """Hold room for pods, by name, until the job's next request. Other jobs are served while they are created."""
        request = self._requests[key]
        self._requests[key] = replace(request, held=(*request.held, *nodes.values()))
        self._expected[key] = nodes
        self._stale = True

    def grant(self, key: str) -> Grant:
        if self._stale:
            before, self._grants = self._grants, allocate(self._free_nodes(), self._requests.values())
            self._stale = False
            for other, grant in self._grants.items():
                if other != key and grant != before.get(other):
                    self._wake(other)
        return self._grants[key]

    def _on_node(self, _old: Node | None, _new: Node | None) -> None:
        self._invalidate()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if (old and old.usage) != (new and new.usage):
            self._invalidate()

    def _invalidate(self) -> None:
        self._stale = True
        # One is enough: its pass allocates again, and wakes the others whose grants have changed.
        waiting = (key for key, grant in self._grants.items() if grant.shortfall and key in self._requests)
        if key := next(waiting, None):
            self._wake(key)

    def _free_nodes(self) -> list[Node]:
        free = {node.name: Counter(node.free) for node in self._cache.nodes.values()}
        for pod in self._cache.pods.values():
            if pod.usage and pod.usage.node in free:
                free[pod.usage.node].subtract(pod.usage.needs)
        for key, nodes in self._expected.items():
            seen = {worker.name for worker in self._cache.workers(key)}
            for name, node in nodes.items():
                if name not in seen and node in free:
                    free[node].subtract(self._requests[key].needs)
        return [replace(node, free=free[node.name]) for node in self._cache.nodes.values()]
