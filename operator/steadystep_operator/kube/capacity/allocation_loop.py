"""Keeps every job's demand, and runs the allocator again whenever they or the cluster have changed."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from steadystep_operator.allocation.allocator import allocate
from steadystep_operator.allocation.snapshot import AllocatorConfig, Grant, QuotaLimit, Request
from steadystep_operator.kube.capacity.demand import Demand
from steadystep_operator.kube.capacity.node_usage import NodeUsage
from steadystep_operator.kube.capacity.proofs import proven_grants
from steadystep_operator.kube.capacity.quota_usage import LAG_SECONDS, Departure, QuotaUsage, count_quota_usage, spend
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.objects.nodes import StoredNode
from steadystep_operator.kube.objects.pods import Pod, PodUsage
from steadystep_operator.kube.objects.quotas import Quota

log = logging.getLogger(__name__)

MOVE_SECONDS = 30  # between moves that pull a job together, in the whole cluster
MAX_PLACEHOLDERS = 64  # of one job at a time, beyond those that would fit on the nodes that there are
_RETRY_SECONDS = 5
_PARTING_SECONDS = 15  # for the pods of a job that is over to end, or to be deleted


@dataclass(frozen=True)
class Allocation:
    """The answer to a demand."""

    grant: Grant
    placeholders: int = 0  # Pending pods to show to a node autoscaler


@dataclass(frozen=True)
class GpuTotals:
    free: float
    held: float
    wanted: float


class AllocationLoop:
    def __init__(
        self, cache: Cache, config: AllocatorConfig, wake: Callable[[str], None], clock: Callable[[], float] = time.time
    ) -> None:
        self._cache, self._config, self._wake, self._clock = cache, config, wake, clock
        self._node_usage = NodeUsage(cache)
        self._demands: dict[str, Demand] = {}
        # By job: the node of each pod that its demand counts and the cache may lack, not yet or no longer.
        self._expected: dict[str, dict[str, str]] = {}
        self._allocations: dict[str, Allocation] = {}  # each is the answer to the job's present demand
        self._parting: dict[str, float] = {}  # jobs that withdrew while they were freeing room: until when it counts
        self._departures: deque[Departure] = deque()
        self._changed = asyncio.Event()
        self._valid_until = math.inf
        self._next_move = 0.0
        self._last_starts: dict[str, float] = {}  # by namespace
        self._mover: str | None = None  # it has been offered a move, and has not taken it yet
        cache.nodes.listeners.append(self._on_node)
        cache.pods.listeners.append(self._on_pod)
        cache.quotas.listeners.append(self._on_quota)
        for store in (cache.resource_slices, cache.device_classes, cache.resource_claims):
            store.listeners.append(self._on_devices)

    def submit(self, demand: Demand) -> Allocation | None:
        """None if the answer has to be worked out. The job is woken then, and whenever the answer changes."""
        key = demand.request.key
        if self._expected.pop(key, None) or self._demands.get(key) != demand:
            before = self._allocations.pop(key, None)
            self._demands[key] = demand
            self._changed.set()
            if demand.is_met and not (before and before.grant.cause):
                self._allocations[key] = Allocation(Grant(demand.request.wanted))
        if key == self._mover:
            self._mover = None
        return self._allocations.get(key)

    def withdraw(self, key: str) -> None:
        self._expected.pop(key, None)
        self._allocations.pop(key, None)
        if demand := self._demands.pop(key, None):
            self._changed.set()
            if demand.request.releasing:
                # A job succeeds on its agents' word, a moment before the kubelets say that its pods have ended.
                self._parting[key] = self._clock() + _PARTING_SECONDS

    def expect(self, key: str, nodes: Mapping[str, str]) -> None:
        """Hold room for pods, by name, until the job's next demand. Other jobs are served while they are created."""
        demand = self._demands[key]
        if not demand.request.held:
            self._last_starts[demand.request.namespace] = self._clock()
        request = replace(demand.request, held=(*demand.request.held, *nodes.values()))
        self._demands[key], self._expected[key] = replace(demand, request=request), dict(nodes)

    def gpus(self) -> GpuTotals:
        usual = self._config.gpu_resource
        requests = [(demand.request, demand.request.gpu_resource or usual) for demand in self._demands.values()]
        return GpuTotals(
            free=sum(map(self._node_usage.free, {usual, *(kind for _, kind in requests)})) / 1000,
            held=sum(len(one.held + one.releasing) * one.needs.get(kind, 0) for one, kind in requests) / 1000,
            wanted=sum(one.wanted * one.needs.get(kind, 0) for one, kind in requests) / 1000,
        )

    async def run(self) -> None:
        """One allocation answers all that has changed meanwhile, and they take at most half of the time."""
        while True:
            seconds = None if math.isinf(self._valid_until) else self._valid_until - self._clock()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
            began = time.monotonic()
            try:
                self.share_out()
            except Exception:
                log.exception("The allocation failed")
                self._changed.set()
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(time.monotonic() - began)

    def share_out(self) -> None:
        now = self._clock()
        self._changed.clear()
        self._valid_until = math.inf
        self._forget_departures(now)
        self._parting = {key: until for key, until in self._parting.items() if until > now}
        has_movable = any(demand.request.movable for demand in self._demands.values())
        may_move = has_movable and now >= self._next_move
        if has_movable and not may_move:
            self._valid_until = self._next_move
        if not may_move and all(map(self._is_content, self._demands)):
            return

        expected = list(self._unseen_pods())
        footprints = [(demand.request.namespace, demand.footprint) for demand, _ in expected]
        quotas = count_quota_usage(
            self._cache.quotas.values(), self._cache.pods.values(), footprints, self._departures, now
        )
        nodes = self._node_usage.nodes((PodUsage(node, demand.request.needs) for demand, node in expected), now)
        requests = [
            self._request(demand, arrival, quotas, may_move=may_move)
            for arrival, demand in enumerate(self._demands.values())
        ]
        requests += self._leavers_of_no_job(quotas, now)
        grants = proven_grants(requests, self._demands, lambda asked: allocate(nodes, asked, quotas.left, self._config))

        if may_move:
            self._next_move = now + MOVE_SECONDS
            self._mover = next((one.key for one in requests if one.movable and grants[one.key].cause == "move"), None)
        self._valid_until = min([self._valid_until, *self._deadlines(now)])
        before, self._allocations = self._allocations, dict(self._allocations_of(requests, grants, quotas))
        for key, allocation in self._allocations.items():
            if allocation != before.get(key):
                self._wake(key)

    def _is_content(self, key: str) -> bool:
        allocation = self._allocations.get(key)
        return self._demands[key].is_met and allocation is not None and not allocation.grant.releases

    def _unseen_pods(self) -> Iterator[tuple[Demand, str]]:
        for key, nodes in self._expected.items():
            seen = {worker.name for worker in self._cache.workers(key) if worker.holds_room}
            yield from ((self._demands[key], node) for name, node in nodes.items() if name not in seen)

    def _request(self, demand: Demand, arrival: int, quotas: QuotaUsage, *, may_move: bool) -> Request:
        request = replace(
            demand.request, arrival=arrival, last_start=self._last_starts.get(demand.request.namespace, 0)
        )
        if request.movable and not may_move and request.key != self._mover:
            request = replace(request, movable=False)
        if charges := quotas.charges(request.namespace, demand.footprint):
            request = replace(request, charges=charges)
        return request

    def _leavers_of_no_job(self, quotas: QuotaUsage, now: float) -> Iterator[Request]:
        """The last pods of deleted and finished jobs. Nobody is preempted for room that they are about to free."""
        pods = self._cache.pods.items() if self._parting else ()
        parting = {uid: pod for uid, pod in pods if pod.job_uid in self._parting}
        for uid, pod in (self._cache.terminating | parting).items():
            worker = pod.worker
            if worker and worker.job_uid not in self._demands and worker.will_free(now) and pod.usage and pod.footprint:
                charges = quotas.charges(pod.namespace, pod.footprint)
                yield Request(uid, 0, 1, pod.usage.needs, releasing=(worker.node,), charges=charges)

    def _allocations_of(
        self, requests: list[Request], grants: Mapping[str, Grant], quotas: QuotaUsage
    ) -> Iterator[tuple[str, Allocation]]:
        spare, admissible = dict(quotas.left), dict(quotas.admissible)
        for request in requests:
            for limit, cost in request.charges.items():
                spare[limit] -= cost * (grants[request.key].size - len(request.held) - len(request.releasing))
        for request in sorted(requests, key=lambda one: one.precedence):
            if request.key in self._demands:
                grant, charges, placeholders = grants[request.key], dict(request.charges), 0
                if grant.additions and charges:
                    # The rest waits for the quota's status to catch up, or the API server would refuse it.
                    count = spend(admissible, charges, len(grant.additions), 0 if request.held else request.minimum)
                    grant = replace(grant, additions=grant.additions[:count])
                if grant.spares and charges:
                    grant = replace(grant, spares=grant.spares[: spend(admissible, charges, len(grant.spares), 0)])
                if request.wakes_autoscaler and not grant.probes:
                    placeholders = _placeholders(request, grant, spare)
                yield request.key, Allocation(grant, placeholders)

    def _deadlines(self, now: float) -> Iterator[float]:
        """When time alone changes what there is to share."""
        if self._departures:
            yield self._departures[0].time + LAG_SECONDS
        if moment := self._node_usage.next_change:
            yield moment
        yield from self._parting.values()
        yield from (pod.deadline for pod in self._cache.terminating.values() if pod.deadline and pod.deadline > now)

    def _forget_departures(self, now: float) -> None:
        while self._departures and self._departures[0].time + LAG_SECONDS <= now:
            self._departures.popleft()

    def _on_node(self, old: StoredNode | None, new: StoredNode | None) -> None:
        self._node_usage.note(old, new, self._clock())
        self._changed.set()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if (old and old.usage) != (new and new.usage):
            self._node_usage.move(old.usage if old else None, new.usage if new else None)
            self._changed.set()
        if old and old.usage and not (new and new.usage) and old.worker and old.worker.job_uid in self._demands:
            # Until the job's next demand, its room would count twice: as free, and as about to be freed.
            self._expected.setdefault(old.worker.job_uid, {})[old.name] = old.usage.node
        if new and new.deadline and not (old and old.deadline):
            self._changed.set()
        if self._cache.quotas and (old and old.footprint) != (new and new.footprint):
            if old and old.footprint:
                self._departures.append(Departure(old.namespace, old.footprint, self._clock()))
            self._changed.set()

    def _on_quota(self, _old: Quota | None, _new: Quota | None) -> None:
        self._changed.set()

    def _on_devices(self, _old: object, _new: object) -> None:
        self._node_usage.devices_changed()
        self._changed.set()


def _placeholders(request: Request, grant: Grant, quotas: dict[QuotaLimit, int]) -> int:
    """An autoscaler adds nodes only for those that do not fit, and only a size that the job can run at is of use."""
    charges, most = dict(request.charges), request.wanted - grant.size
    affordable = grant.size + spend(dict(quotas), charges, most, request.minimum - grant.size)
    sizes = [
        size
        for size in request.sizes or range(affordable + 1)
        if max(request.minimum, grant.size + 1) <= size <= affordable
    ]
    limit = grant.size + grant.unused_room + MAX_PLACEHOLDERS
    target = max((size for size in sizes if size <= limit), default=min(limit, affordable) if sizes else grant.size)
    return spend(quotas, charges, target - grant.size, 0)
