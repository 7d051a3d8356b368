"""Takes room from other jobs: shrinks before it pauses, and takes nothing that does not help."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto

import numpy as np

from steadystep_operator.allocation.ledger import Job, Ledger
from steadystep_operator.allocation.topology import Mask

_MOST_PAUSES_RECONSIDERED = 8


class Entitlement(Enum):
    """What a job may take from others."""

    GROWTH = auto()  # takes what less urgent jobs, and richer equals, have above their minimum
    MINIMUM = auto()  # takes that from any equal too
    URGENT = auto()  # pauses less urgent jobs too


class Preemptor:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        columns = [
            (job.request.priority, job.request.minimum, job.request.pausable, job.gpus, job.tenant, job.request.shares)
            for job in ledger.jobs
        ]
        table = np.array(columns, dtype=np.int64).reshape(-1, 6).T
        self._priorities, self._minimums, self._pausable, self._gpus, self._tenants, self._shares = table
        self._last_answer: tuple[object, bool] = None, False

    def has_donors(self, job: Job) -> bool:
        """A quick test that spares a full cluster's waiting jobs the search."""
        if not job.request.shares:
            return False
        journal = self._ledger.journal
        state = (job.request.priority, len(journal), journal[-1:])  # after an undo, a length can come again
        if self._last_answer[0] != state:
            floor = self._minimums * (self._priorities == state[0])
            self._last_answer = state, bool(((self._ledger.sizes > floor) & (self._priorities <= state[0])).any())
        return self._last_answer[1]

    def grow(self, job: Job, size: int, allowed: Mask) -> bool:
        """Bring the job to this size, or change nothing."""
        return self.has_donors(job) and self._reach(job, size, allowed, Entitlement.GROWTH)

    def admit(self, job: Job, allowed: Mask) -> bool:
        """Bring the job to its minimum, or change nothing."""
        ledger, mark, minimum = self._ledger, len(self._ledger.journal), job.request.minimum
        if self._reach(job, minimum, allowed, Entitlement.MINIMUM):
            return True
        running = {
            other for other in self._donors(job, Entitlement.URGENT) if other.request.priority < job.request.priority
        }
        if not running or not self._reach(job, minimum, allowed, Entitlement.URGENT):
            return False
        paused = sorted((other for other in running if not other.placed), key=lambda o: (-o.request.priority, o.number))
        # A later pause may have made an earlier pause, or a shrink, needless: find the ones that are needed.
        for spared in paused[:_MOST_PAUSES_RECONSIDERED]:
            ledger.undo(mark)
            if self._reach(job, minimum, allowed, Entitlement.MINIMUM, pausing=[o for o in paused if o is not spared]):
                paused.remove(spared)
        ledger.undo(mark)
        return self._reach(job, minimum, allowed, Entitlement.MINIMUM, paused) or self._reach(
            job, minimum, allowed, Entitlement.URGENT
        )

    def _reach(self, job: Job, size: int, allowed: Mask, entitlement: Entitlement, pausing: Sequence[Job] = ()) -> bool:
        ledger, mark = self._ledger, len(self._ledger.journal)
        for other in pausing:
            ledger.take(other, other.placed, by=job)
        while job.size < size:
            ledger.give(job, ledger.choose(job, size - job.size, allowed))
            if job.size < size and not self._add_one(job, allowed, entitlement):
                ledger.undo(mark)
                return False
        return True

    def _add_one(self, job: Job, allowed: Mask, entitlement: Entitlement) -> bool:
        ledger, mark = self._ledger, len(self._ledger.journal)
        donors = self._donors(job, entitlement)
        if not donors:
            return False
        if job.caps is not None:
            allowed = allowed & (ledger.below_caps(job) > 0)
        if ledger.room(job, allowed).any() or self._free_a_node(job, allowed, entitlement, donors):
            self._free_quota(job, entitlement, donors)
            if nodes := ledger.choose(job, 1, allowed):
                ledger.give(job, nodes)
                return True
        ledger.undo(mark)
        return False

    def _free_a_node(self, job: Job, allowed: Mask, entitlement: Entitlement, donors: Sequence[Job]) -> bool:
        """Go through the donors until those seen so far can clear one node between them."""
        ledger = self._ledger
        lacking: dict[int, dict[int, int]] = {}
        offers: dict[int, list[Job]] = defaultdict(list)
        for donor in donors:
            needs, most = dict(donor.needs), self._most_to_give(donor, job, entitlement)
            nodes = [node for node in donor.placed if allowed[node]]
            for node in (
                (node for node in ledger.topology.farthest_first(donor.placed) if allowed[node]) if nodes else ()
            ):
                if node not in lacking:
                    lacking[node] = {row: need - int(ledger.free[row, node]) for row, need in job.needs}
                count = min(most, nodes.count(node))
                offers[node] += [donor] * count
                lacking[node] = {row: amount - count * needs.get(row, 0) for row, amount in lacking[node].items()}
                if max(lacking[node].values(), default=0) <= 0 and self._clear(node, job, entitlement, offers[node]):
                    return True
        return False

    def _clear(self, node: int, job: Job, entitlement: Entitlement, offers: list[Job]) -> bool:
        ledger, mark = self._ledger, len(self._ledger.journal)

        def is_enough(donors: Sequence[Job]) -> bool:
            freed = [sum(dict(donor.needs).get(row, 0) for donor in donors) for row, _ in job.needs]
            return all(
                int(ledger.free[row, node]) + more >= need for (row, need), more in zip(job.needs, freed, strict=True)
            )

        needed = list(offers)
        for donor in reversed(offers):
            fewer = list(needed)
            fewer.remove(donor)
            needed = fewer if is_enough(fewer) else needed
        for donor in needed:
            if is_enough(()):  # a donor that steps down by several replicas frees more than it offered
                break
            if node in donor.placed and not self._take(donor, node, job, entitlement):
                ledger.undo(mark)
                return False
        return True

    def _free_quota(self, job: Job, entitlement: Entitlement, donors: Sequence[Job]) -> None:
        ledger = self._ledger

        def exhausted() -> Iterator[object]:
            return (k for k, need in job.request.charges.items() if ledger.quotas.get(k, need) < need)

        for donor in donors if not ledger.quota_room(job) else ():
            while donor.placed and any(limit in donor.request.charges for limit in exhausted()):
                if not self._take(donor, ledger.topology.farthest_first(donor.placed)[0], job, entitlement):
                    break

    def _take(self, donor: Job, node: int, job: Job, entitlement: Entitlement) -> bool:
        if not self._most_to_give(donor, job, entitlement):
            return False
        size = donor.at_most(donor.size - 1)
        self._ledger.take(donor, [node] * min(donor.size - size, donor.placed.count(node)), by=job)
        self._ledger.shrink(donor, size, by=job)
        return True

    def _most_to_give(self, donor: Job, job: Job, entitlement: Entitlement) -> int:
        surplus = max(0, donor.size - donor.request.minimum)
        if donor.request.priority < job.request.priority:
            return donor.size if entitlement is Entitlement.URGENT and donor.request.pausable else surplus
        if entitlement is not Entitlement.GROWTH:
            return surplus
        # Only so many that the donor ends no poorer than the taker, so the two never trade back and forth.
        if donor.tenant == job.tenant:
            lead = donor.size * donor.gpus - job.size * job.gpus
        else:
            lead = int(self._ledger.tenant_gpus[donor.tenant] - self._ledger.tenant_gpus[job.tenant])
        return max(0, donor.size - donor.at_least(donor.size - min(surplus, (lead - job.gpus) // donor.gpus)))

    def _donors(self, job: Job, entitlement: Entitlement) -> list[Job]:
        """Those that can shrink before those that must pause; then the least urgent, the richest, the newest."""
        ledger, priority = self._ledger, job.request.priority
        can_shrink = ledger.sizes > self._minimums
        lower = (self._priorities < priority) & job.request.preempts
        equal = self._priorities == priority
        own_gpus, tenant_gpus = ledger.sizes * self._gpus, ledger.tenant_gpus[self._tenants]
        if entitlement is Entitlement.GROWTH:
            lead = np.where(
                self._tenants == job.tenant, own_gpus - own_gpus[job.number], tenant_gpus - tenant_gpus[job.number]
            )
            equal &= (lead >= job.gpus + self._gpus) & (self._gpus > 0) & (job.gpus > 0)
            if ledger.by_goodput[job.tenant]:
                equal &= self._tenants != job.tenant
        willing = can_shrink & (lower | equal)
        if entitlement is Entitlement.URGENT:
            willing |= lower & (self._pausable > 0) & (ledger.sizes > 0)
        willing &= self._shares > 0
        willing[job.number] = False
        found = np.flatnonzero(willing)
        keys = (-found, -own_gpus[found], -tenant_gpus[found], self._priorities[found], ~can_shrink[found])
        return [ledger.jobs[number] for number in found[np.lexsort(keys)].tolist()] if len(found) else []
