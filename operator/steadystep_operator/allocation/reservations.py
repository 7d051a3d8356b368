"""Sets nodes aside for a job that has waited long, so that a stream of small jobs cannot keep it out for ever."""

from functools import cached_property

import numpy as np

from steadystep_operator.allocation.ledger import Job, Ledger
from steadystep_operator.allocation.snapshot import QuotaLimit
from steadystep_operator.allocation.topology import Counts, Mask

_MOST_RESERVATIONS = 8


class Reservations:
    """A reserved node takes no minimum that the waiting job could not clear away. Anything else may fill it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._made: list[tuple[Job, Mask, frozenset[QuotaLimit]]] = []
        self._tried: set[object] = set()

    def closed_to(self, job: Job) -> Mask:
        closed = np.zeros(len(self._ledger.nodes), dtype=bool)
        for waiting, nodes, limits in self._made:
            if self._blocks(waiting, job):
                closed |= nodes | bool(limits & job.request.charges.keys())
        return closed

    def reserve(self, job: Job, kind: object) -> None:
        """Only the first job of each `kind` gets a reservation, and none that could never be met."""
        if kind in self._tried or len(self._made) >= _MOST_RESERVATIONS:
            return
        self._tried.add(kind)
        ledger, minimum = self._ledger, job.request.minimum
        free, quotas = ledger.without_jobs
        if ledger.quota_room(job, quotas) < minimum:
            return
        allowed = ledger.allowed(job) & ~self.closed_to(job)
        limits = frozenset(
            k for k, need in job.request.charges.items() if ledger.quotas.get(k, need * minimum) < need * minimum
        )
        # Nodes that only training jobs stand in the way of are surest to come free; other pods may never end.
        for emptied in (free, ledger.without_pods):
            room = ledger.room(job, allowed, emptied)
            domains = ledger.topology.domains(job.request.within, room, minimum) if job.request.within else [allowed]
            room = room * next(iter(domains), False)
            if room.sum() >= minimum:
                self._made.append((job, self._nearest_to_free(job, room), limits))
                return

    def _nearest_to_free(self, job: Job, room: Counts) -> Mask:
        order = np.lexsort((-self._free_of_minimums, room == 0))
        enough = int(np.searchsorted(np.cumsum(room[order]), job.request.minimum)) + 1
        mask = np.zeros(len(room), dtype=bool)
        mask[order[:enough]] = True
        return mask

    @cached_property
    def _free_of_minimums(self) -> Counts:
        """Replicas above a minimum come and go, and must not make the choice of nodes wander."""
        gpus: Counts = self._ledger.free[0].copy()
        for job in self._ledger.jobs:
            for node in job.placed[job.request.minimum :]:
                gpus[node] += job.gpus
        return gpus

    @staticmethod
    def _blocks(waiting: Job, job: Job) -> bool:
        ours, theirs = job.request, waiting.request
        can_be_paused = ours.priority < theirs.priority and theirs.preempts and ours.pausable and ours.shares
        return waiting is not job and not can_be_paused and theirs.priority >= ours.priority
