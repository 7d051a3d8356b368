"""Who holds what as one allocation goes on, counting the room of departing pods as free."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from steadystep_operator.allocation.eligibility import exclusion
from steadystep_operator.allocation.snapshot import (
    HOST_PORT,
    AllocatorConfig,
    Constraints,
    Node,
    QuotaLimit,
    Request,
    Resources,
)
from steadystep_operator.allocation.topology import Counts, Mask, Topology

_MOST = 2**60  # amounts are cut to this, so that sums of them fit in 64 bits
_MOST_REPLICAS = 2**11
ANY_GPU = "GPUs of any kind"


@dataclass(eq=False)
class Job:
    """A grant in the making."""

    request: Request  # with its minimum and its wish moved inwards, to sizes that it can run at
    asked: Request  # as it came
    sizes: Sequence[int]  # that it can run at, rising
    number: int
    needs: list[tuple[int, int]]  # a resource's row, and the amount
    gpus: int  # of one replica
    tenant: int  # the same for jobs of one namespace and priority
    placed: list[int] = field(default_factory=list)
    settled: Sequence[int] = ()  # where it was when this round began
    taken_by: "Job | None" = None
    caps: Counts | None = None  # the most replicas on each node, whatever room it has

    @property
    def size(self) -> int:
        return len(self.placed)

    @property
    def is_admitted(self) -> bool:
        return self.size >= self.request.minimum

    def at_most(self, size: int) -> int:
        """The largest size up to this one that it can run at, or 0."""
        return self.sizes[index - 1] if (index := bisect_right(self.sizes, size)) else 0

    def at_least(self, size: int) -> int:
        """The smallest size from this one on that it can run at. Past the largest, the size itself."""
        return self.sizes[index] if (index := bisect_left(self.sizes, size)) < len(self.sizes) else size


Change = tuple[Job, list[int], Job | None, Sequence[int], int]  # where it was, its taker, the nodes, given or taken


def _narrowed(request: Request) -> tuple[Request, Request, Sequence[int]]:
    if request.sizes is None:
        return request, request, range(request.minimum, request.wanted + 1)
    sizes = sorted(size for size in request.sizes if request.minimum <= size <= request.wanted)
    narrowed = replace(request, minimum=sizes[0], wanted=sizes[-1]) if sizes else replace(request, wanted=0)
    return narrowed, request, sizes


class Ledger:
    def __init__(
        self,
        nodes: Sequence[Node],
        requests: Sequence[Request],
        quotas: Mapping[QuotaLimit, int],
        config: AllocatorConfig,
    ) -> None:
        gone = {name for one in requests for name in (*one.held, *one.releasing)} - {node.name for node in nodes}
        named = {node.name: node for node in nodes} | {name: Node(name, {}, ready=False) for name in gone}
        self.nodes = [named[name] for name in sorted(named)]
        self.number_of = {node.name: number for number, node in enumerate(self.nodes)}
        self.topology = Topology(self.nodes, config.topology_keys)
        self.steady = np.array([node.steady for node in self.nodes], dtype=bool)
        self.gpu_resource = config.gpu_resource
        # Fairness is measured in the first resource, which for several kinds of GPU is their sum.
        self._gpu_kinds = {config.gpu_resource, *(one.gpu_resource for one in requests if one.gpu_resource)}
        first = ANY_GPU if len(self._gpu_kinds) > 1 else config.gpu_resource
        self.resources = [first, *sorted({r for one in requests for r in one.needs} - {first})]
        self.time_sliced = np.array([node.time_sliced for node in self.nodes], dtype=bool)
        self.free_now = self._table([node.free for node in self.nodes])
        self.free = self.free_now.copy()
        self.quotas_now, self.quotas = dict(quotas), dict(quotas)
        self._exclusions: dict[Constraints, tuple[Mask, Counter[str]]] = {}
        self._rooms_alone: dict[object, Counts] = {}
        self._rooms_when_empty: dict[object, int] = {}

        row_of, tenants = {name: row for row, name in enumerate(self.resources)}, dict[object, int]()
        self.jobs: list[Job] = []
        for number, request in enumerate(requests):
            gpus = request.needs.get(request.gpu_resource or config.gpu_resource, 0)
            needs = (
                (row_of[name], min(need, _MOST)) for name, need in {**request.needs, first: gpus}.items() if need > 0
            )
            tenant = (request.priority, request.namespace) if request.shares else number
            job = Job(
                *_narrowed(request), number, sorted(needs), min(gpus, 2**32), tenants.setdefault(tenant, len(tenants))
            )
            self.jobs.append(job)
        for job in self.jobs if self.time_sliced.any() else filter(lambda job: job.request.caps, self.jobs):
            job.caps = self._caps(job)
        # By job and by tenant, for questions about all of them at once.
        self.sizes = np.zeros(len(self.jobs), dtype=np.int64)
        self.tenant_gpus = np.zeros(len(tenants), dtype=np.int64)
        self.by_goodput = np.zeros(len(tenants), dtype=bool)  # its jobs share by goodput, not equally
        self.journal: list[Change] = []
        for job in self.jobs:
            job.settled = job.placed = [self.number_of[name] for name in job.request.held]
            self._count(job, job.size)
            charge(job, [self.number_of[name] for name in job.request.releasing], -1, self.free, self.quotas)

    @cached_property
    def without_jobs(self) -> tuple[Counts, dict[QuotaLimit, int]]:
        """The room and the quotas that would be free if no job held any."""
        free, quotas = self.free.copy(), dict(self.quotas)
        for job in self.jobs:
            charge(job, job.placed, -1, free, quotas)
        return free, quotas

    @cached_property
    def without_pods(self) -> Counts:
        return np.maximum(self.without_jobs[0], self._table([node.capacity for node in self.nodes]))

    def _table(self, amounts: Sequence[Resources]) -> Counts:
        """A row for each resource, a column for each node."""
        rows = [self._row(name, amounts) for name in self.resources]
        return np.array(rows, dtype=np.int64).reshape(len(self.resources), len(amounts))

    def _row(self, name: str, amounts: Sequence[Resources]) -> list[int]:
        if name == ANY_GPU:
            return [min(sum(max(0, one.get(kind, 0)) for kind in self._gpu_kinds), _MOST) for one in amounts]
        default = 1000 if name.startswith(HOST_PORT) else 0
        return [max(-_MOST, min(one.get(name, default), _MOST)) for one in amounts]

    def _caps(self, job: Job) -> Counts:
        caps = np.full(len(self.nodes), _MOST_REPLICAS)
        if job.gpus:
            caps[self.time_sliced] = job.gpus <= 1000
        for name in job.request.caps.keys() & self.number_of.keys():
            caps[self.number_of[name]] = min(caps[self.number_of[name]], job.request.caps[name])
        return caps

    def below_caps(self, job: Job) -> Counts:
        """How many more of its replicas each node may have."""
        assert job.caps is not None
        left: Counts = job.caps - np.bincount(np.array(job.placed, dtype=np.int64), minlength=len(job.caps))
        return np.maximum(0, left)

    def shares_by_goodput(self, job: Job) -> bool:
        return bool(job.gpus and self.by_goodput[job.tenant])

    def exclusions(self, job: Job) -> tuple[Mask, Counter[str]]:
        """The nodes that the job's pods may go on at all, and a count of the others by reason."""
        return self._excluding(job.request.constraints)

    def named(self, names: frozenset[str]) -> Mask:
        mask = np.zeros(len(self.nodes), dtype=bool)
        mask[[self.number_of[name] for name in names & self.number_of.keys()]] = True
        return mask

    def allowed(self, job: Job) -> Mask:
        """Where its next replica may go. A job with a required domain stays in the one that it is in."""
        mask = self.exclusions(job)[0]
        if job.request.within and job.placed:
            return mask & self.topology.domain_of(job.request.within, job.placed[0])
        return mask

    def room(self, job: Job, allowed: Mask, free: Counts | None = None) -> Counts:
        """How many of its replicas each node takes."""
        room = self._fitting(job, allowed, self.free if free is None else free)
        return room if job.caps is None else np.minimum(room, self.below_caps(job))

    def _fitting(self, job: Job, allowed: Mask, free: Counts) -> Counts:
        room = np.zeros(len(allowed), dtype=np.int64)
        # Most nodes are usually full, and comparing is much quicker than dividing.
        for row, need in job.needs:
            if not np.count_nonzero(allowed := allowed & (free[row] >= need)):
                return room
        open_nodes = allowed.nonzero()[0]
        counts = np.full(len(open_nodes), _MOST_REPLICAS)
        for row, need in job.needs:
            counts = np.minimum(counts, free[row][open_nodes] // need)
        room[open_nodes] = counts
        return room

    def room_when_empty(self, job: Job) -> int:
        """How many of its replicas all nodes would take with no pod on them, whatever its constraints."""
        if (needs := tuple(job.needs)) not in self._rooms_when_empty:
            self._rooms_when_empty[needs] = int(self._fitting(job, np.ones_like(self.steady), self.without_pods).sum())
        return self._rooms_when_empty[needs]

    def room_alone(self, job: Job) -> Counts:
        """How many of its replicas each node would take if no job held any."""
        if (needs := tuple(job.needs)) not in self._rooms_alone:
            self._rooms_alone[needs] = self._fitting(job, np.ones_like(self.steady), self.without_jobs[0])
        return self._rooms_alone[needs] if job.caps is None else np.minimum(self._rooms_alone[needs], job.caps)

    def quota_room(self, job: Job, quotas: Mapping[QuotaLimit, int] | None = None) -> int:
        quotas = self.quotas if quotas is None else quotas
        charges = job.request.charges.items()
        return max(0, min((quotas[k] // need for k, need in charges if need and k in quotas), default=_MOST_REPLICAS))

    def choose(self, job: Job, count: int, allowed: Mask) -> list[int]:
        """Free places for up to `count` more replicas."""
        count = min(count, self.quota_room(job))
        if count <= 0 or not np.count_nonzero(room := self.room(job, allowed)):
            return []
        # Hosts with the fewest free GPUs are filled first, whatever limits the job itself.
        spare = np.minimum(self.free[0], 2**40) * (2 * _MOST_REPLICAS) + room
        if not job.request.suspect:
            return self.topology.choose(job.placed, count, room, spare)
        suspect = self.named(job.request.suspect)
        chosen = self.topology.choose(job.placed, count, room * ~suspect, spare)
        return chosen + self.topology.choose([*job.placed, *chosen], count - len(chosen), room * suspect, spare)

    def choose_whole(self, job: Job, size: int, allowed: Mask) -> list[int]:
        """Free places that bring the job to the largest size, up to this one, that it can run at."""
        chosen = self.choose(job, size - job.size, allowed)
        count = job.at_most(job.size + len(chosen)) - job.size
        return chosen if count == len(chosen) else self.choose(job, count, allowed)

    def shrink(self, job: Job, size: int, by: Job | None = None) -> None:
        """Down to this size, the farthest replicas first."""
        while job.size > size:
            node = self.topology.farthest_first(job.placed)[0]
            self.take(job, [node] * min(job.size - size, job.placed.count(node)), by)

    def give(self, job: Job, nodes: Sequence[int]) -> None:
        if nodes:
            self._change(job, [*job.placed, *nodes], job.taken_by, nodes, 1)

    def take(self, job: Job, nodes: Sequence[int], by: Job | None = None) -> None:
        if nodes:
            newest_first = job.placed[::-1]
            for node in nodes:
                newest_first.remove(node)
            self._change(job, newest_first[::-1], by or job.taken_by, nodes, -1)

    def undo(self, mark: int) -> None:
        """Go back to when the journal had this length."""
        while len(self.journal) > mark:
            job, placed, taken_by, nodes, sign = self.journal.pop()
            job.placed, job.taken_by = placed, taken_by
            charge(job, nodes, -sign, self.free, self.quotas)
            self._count(job, -sign * len(nodes))

    def redo(self, changes: Sequence[Change]) -> None:
        """Make again what was undone. What a job gives up here counts as taken from it."""
        for job, _, _, nodes, sign in changes:
            if sign > 0:
                self.give(job, nodes)
            else:
                self.take(job, nodes, by=job)

    def _change(self, job: Job, placed: list[int], taken_by: Job | None, nodes: Sequence[int], sign: int) -> None:
        self.journal.append((job, job.placed, job.taken_by, nodes, sign))
        job.placed, job.taken_by = placed, taken_by
        charge(job, nodes, sign, self.free, self.quotas)
        self._count(job, sign * len(nodes))

    def _count(self, job: Job, replicas: int) -> None:
        self.sizes[job.number] += replicas
        self.tenant_gpus[job.tenant] += replicas * job.gpus

    def _excluding(self, constraints: Constraints) -> tuple[Mask, Counter[str]]:
        if known := self._exclusions.get(constraints):
            return known
        if own := constraints.avoided | constraints.faulty:  # differs from job to job: look at only those again
            mask, reasons = self._excluding(replace(constraints, avoided=frozenset(), faulty=frozenset()))
            numbers = [self.number_of[name] for name in own & self.number_of.keys()]
        else:
            mask, reasons, numbers = np.ones(len(self.nodes), dtype=bool), Counter(), list(range(len(self.nodes)))
        mask, reasons = mask.copy(), reasons.copy()
        for number in numbers:
            if mask[number] and (reason := exclusion(self.nodes[number], constraints)):
                mask[number] = False
                reasons[reason] += 1
        self._exclusions[constraints] = mask, reasons
        return mask, reasons


def charge(job: Job, nodes: Sequence[int], sign: int, free: Counts, quotas: dict[QuotaLimit, int]) -> None:
    for node in set(nodes):
        count = nodes.count(node)
        for row, need in job.needs:
            free[row, node] -= sign * min(count * need, _MOST)
    for limit, need in job.request.charges.items() if nodes else ():
        if limit in quotas:
            quotas[limit] -= sign * len(nodes) * need
