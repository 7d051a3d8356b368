"""The devices of each class that each node offers, and those that claims of other pods than our workers hold."""

from collections import Counter, defaultdict

from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.objects.devices import DEVICES

ByNode = dict[str, Counter[str]]


class DeviceUsage:
    """A worker's devices are counted with its pod, from its making to its end, and so not by its claims."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._ours: set[str] = set()  # claims, which outlive their pods for a moment

    def count(self) -> tuple[ByNode, ByNode]:
        cache, newest = self._cache, defaultdict[tuple[str, str], int](int)
        for one in cache.resource_slices.values():
            newest[one.pool] = max(newest[one.pool], one.generation)
        workers = {
            uid for uid, one in cache.resource_claims.items() if (pod := cache.pods.get(one.pod or "")) and pod.worker
        }
        self._ours = workers | (self._ours & cache.resource_claims.keys())
        # A device of ours is gone from any other class that it is in.
        counted_as = {
            device: asked if uid in self._ours else None
            for uid, claim in cache.resource_claims.items()
            for device, asked in claim.allocated
        }
        offered, taken = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
        for one in cache.resource_slices.values():
            for device in one.devices if one.generation == newest[one.pool] else ():
                for name in (kind.name for kind in cache.device_classes.values() if kind.facts <= device.facts):
                    offered[device.node][name + DEVICES] += 1000
                    taken[device.node][name + DEVICES] += 1000 * (counted_as.get(device.id, name) != name)
        return dict(offered), dict(taken)
