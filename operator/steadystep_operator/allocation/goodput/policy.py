"""The goodput policy: divides a namespace's fair share among its jobs of one priority, when they want more than that.

A plan is made in GPUs, as if any were as good as any other. It is then tried on the real nodes, and kept only if the
jobs are better off as they really lie.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from steadystep_operator.allocation.fairness import even_shares
from steadystep_operator.allocation.goodput.knapsack import best_options
from steadystep_operator.allocation.goodput.utility import Utility
from steadystep_operator.allocation.ledger import Job, Ledger
from steadystep_operator.allocation.preemption import Preemptor
from steadystep_operator.allocation.reservations import Reservations

_MOST_PLANS = 3
_MOST_JOBS_REPLANNED = 128  # a larger cluster has time for only one plan a round
_NOISE = 1e-9

Shape = tuple[int, bool]  # a size, and whether it is to be on one node


def contended_shares(ledger: Ledger, jobs: Sequence[Job]) -> dict[int, int]:
    """The fair share, in GPUs, of each tenant whose jobs have a forecast and cannot all have what they want."""
    jobs = [job for job in jobs if job.gpus]
    if not any(job.request.forecast for job in jobs):
        return {}
    tenants, priority = defaultdict[int, list[Job]](list), jobs[0].request.priority
    for job in jobs:
        tenants[job.tenant].append(job)
    pool = np.clip(ledger.free[0], 0, 2**40)
    for job in ledger.jobs:
        if job.request.priority <= priority:
            for node in job.placed[0 if job.request.priority == priority else job.request.minimum :]:
                pool[node] += job.gpus
    masks = {job.request.constraints: ledger.exclusions(job)[0] for job in jobs}
    reach = {constraints: int(pool[mask].sum()) for constraints, mask in masks.items()}
    wishes = {tenant: sum(job.request.wanted * job.gpus for job in own) for tenant, own in tenants.items()}
    bounds = [
        (
            sum(job.request.minimum * job.gpus for job in own if job.is_admitted),
            min(wishes[tenant], int(ledger.tenant_gpus[tenant]) + max(ledger.quota_room(j) * j.gpus for j in own)),
        )
        for tenant, own in tenants.items()
    ]
    shares = even_shares(int(pool[np.logical_or.reduce(list(masks.values()))].sum()), bounds)
    asked = Counter[object]()
    for job in jobs:
        asked[job.request.constraints] += job.request.wanted * job.gpus
    return {
        tenant: share
        for (tenant, own), share in zip(tenants.items(), shares, strict=True)
        if len(own) > 1  # what a lone job gave up would go to nobody
        and any(job.request.forecast for job in own)
        and (share < wishes[tenant] or any(asked[j.request.constraints] > reach[j.request.constraints] for j in own))
    }


class GoodputPolicy:
    """Divides the share of one tenant among its admitted jobs."""

    def __init__(
        self, ledger: Ledger, preemptor: Preemptor, reservations: Reservations, jobs: Sequence[Job], share: int
    ) -> None:
        self._ledger, self._preemptor, self._reservations, self._jobs = ledger, preemptor, reservations, jobs
        # A job that moves as a whole holds nothing for a moment, and one that waits could take its place for good.
        priority = jobs[0].request.priority
        is_queue = any(not j.is_admitted and j.request.wanted and j.request.priority >= priority for j in ledger.jobs)
        self._mobile = {job for job in jobs if not job.settled or (job.request.pausable and not is_queue)}
        fair = even_shares(share, [(job.request.minimum * job.gpus, job.request.wanted * job.gpus) for job in jobs])
        self._utilities = {job: Utility(job, gpus // job.gpus) for job, gpus in zip(jobs, fair, strict=True)}

    def divide(self, budget: int) -> None:
        """Carry out the best of a few plans. Each allows for what the one before it could not get."""
        ledger, mark = self._ledger, len(self._ledger.journal)
        limits = {job: self._limits(job) for job in self._jobs}
        options = {job: self._utilities[job].options(*limits[job]) for job in self._jobs}
        best, to_beat = None, self._total() + _NOISE
        for _ in range(_MOST_PLANS if len(ledger.jobs) <= _MOST_JOBS_REPLANNED else 1):
            picks = dict(zip(options, best_options([one for _, one in options.values()], budget), strict=True))
            hoped = sum(options[job][1].utilities[pick] for job, pick in picks.items())
            targets = {job: options[job][0][pick] for job, pick in picks.items()}
            missed: dict[Job, int] = {}
            for afresh in (False, True):
                if hoped <= to_beat:
                    break
                if self._carry_out(targets, afresh) and self._total() > to_beat:
                    best, to_beat = ledger.journal[mark:], self._total() + _NOISE
                missed = {job: job.size for job in self._jobs if not _meets(job.placed, targets[job])}
                ledger.undo(mark)
            if hoped <= to_beat or not missed:
                break
            for job, reached in missed.items():
                size, (most, most_together) = targets[job][0], limits[job]
                limits[job] = (max(reached, job.size), most_together) if reached < size else (most, size - 1)
                options[job] = self._utilities[job].options(*limits[job])
        ledger.redo(best or ())

    def use_free_room(self) -> None:
        """Let each job in turn have what no plan could place, if it is better off for it."""
        ledger = self._ledger
        for job in self._jobs:
            if job.size >= job.request.wanted:
                continue
            room = int(ledger.room(job, allowed := ledger.allowed(job) & ledger.steady).sum())
            if not (room := min(room, ledger.quota_room(job))):
                continue
            utility = self._utilities[job]
            targets, options = utility.options(job.size + room, 0)
            if options.utilities.max() > utility.of(job.placed) + _NOISE:
                nodes = ledger.choose_whole(job, targets[int(options.utilities.argmax())][0], allowed)
                if utility.of([*job.placed, *nodes]) > utility.of(job.placed) + _NOISE:
                    ledger.give(job, nodes)

    def _total(self) -> float:
        return sum(utility.of(job.placed) for job, utility in self._utilities.items())

    def _limits(self, job: Job) -> tuple[int, int]:
        """The most replicas that it could have, in all and on one node, were it the only job."""
        room = self._ledger.room_alone(job) * (self._ledger.allowed(job) & self._ledger.steady)
        on_one = room if job in self._mobile else room[list(self._utilities[job].held)]
        return max(job.size, int(room.sum()) + int(np.count_nonzero(room[job.placed] == 0))), int(on_one.max())

    def _carry_out(self, targets: Mapping[Job, Shape], afresh: bool) -> bool:
        """`afresh` lets the jobs that change anyway make way for each other. False if one is left unable to run."""
        ledger, before = self._ledger, {job: job.placed for job in self._jobs}
        changing = [
            job
            for job in self._jobs
            if not _meets(job.placed, targets[job]) or Counter(job.placed) != self._utilities[job].held
        ]
        for job in changing:
            held = self._utilities[job].held
            if afresh and job in self._mobile:
                ledger.take(job, job.placed, by=job)
            else:
                ledger.take(job, list((Counter(job.placed) - held).elements()))
                ledger.shrink(job, targets[job][0], by=job)
        # A job that needs a whole node has the fewest places to choose from.
        changing.sort(key=lambda job: (not targets[job][1], -targets[job][0]))
        for job in changing if not afresh else ():
            self._take_back(job, targets[job][0])
        for job in changing:
            if targets[job][1] and not _meets(job.placed, targets[job]):
                self._gather(job, targets[job][0])
        for job in changing:
            self._take_back(job, targets[job][0])
        for job in changing:
            self._grow(job, targets[job][0], before[job])
        return all(job.is_admitted and self._keeps_running(job, job.placed, before[job]) for job in changing)

    def _keeps_running(self, job: Job, placed: Sequence[int], before: Sequence[int]) -> bool:
        """Or else may stop while it moves."""
        if job in self._mobile:
            return True
        held = Counter(self._ledger.number_of[name] for name in job.request.held)
        kept, kept_before = ((held & Counter(nodes)).total() for nodes in (placed, before))
        return kept >= min(job.request.minimum, kept_before)

    def _take_back(self, job: Job, size: int) -> None:
        """Return to the places that it holds, as far as they are free."""
        ledger, held = self._ledger, self._utilities[job].held
        for node, count in (held - Counter(job.placed)).most_common() if job.size < size else ():
            is_faulty = ledger.nodes[node].name in job.request.constraints.faulty
            if not is_faulty and (ledger.allowed(job)[node] or not job.request.within):
                fitting = (int(ledger.free[row, node]) // need for row, need in job.needs)
                ledger.give(job, [node] * min(count, size - job.size, ledger.quota_room(job), *fitting))

    def _gather(self, job: Job, size: int) -> None:
        """Put all of the job on one node, if there is one: where it holds most, or else the tightest."""
        ledger, mark, utility = self._ledger, len(self._ledger.journal), self._utilities[job]
        allowed = ledger.allowed(job) & ledger.steady
        ledger.take(job, before := job.placed, by=job)
        is_open = ledger.room(job, allowed & ~self._reservations.closed_to(job)) >= size
        nodes = [node for node, _ in utility.held.most_common() if is_open[node]][:1] * size
        if not nodes and job in self._mobile:
            nodes = ledger.choose(job, size, is_open)
        if len(nodes) == size <= ledger.quota_room(job) and self._keeps_running(job, nodes, before):
            ledger.give(job, nodes)
        else:
            ledger.undo(mark)

    def _grow(self, job: Job, size: int, before: Sequence[int]) -> None:
        ledger = self._ledger
        if job.size >= size:
            return
        allowed = ledger.allowed(job) & ledger.steady
        if job.request.within and not job.placed:
            allowed &= ledger.topology.domain_of(job.request.within, before[0])
        if not job.is_admitted:
            allowed &= ~self._reservations.closed_to(job)
        ledger.give(job, ledger.choose_whole(job, size, allowed))
        while job.size < size and self._preemptor.grow(job, job.at_least(job.size + 1), allowed):
            pass
        if job.is_admitted:
            ledger.shrink(job, job.at_most(job.size), by=job)


def _meets(placed: Sequence[int], target: Shape) -> bool:
    size, together = target
    return len(placed) == size and not (together and len(set(placed)) > 1)
