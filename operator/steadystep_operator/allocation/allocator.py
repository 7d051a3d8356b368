"""Shares the nodes out. For each priority in turn: every job's minimum or nothing, then what is left, fairly.

Where jobs have forecasts, a namespace's fair share is divided among them by goodput.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from types import MappingProxyType

import numpy as np

from steadystep_operator.allocation.fairness import fair_sizes, in_turn, places_in_queue, poorest_first
from steadystep_operator.allocation.goodput.policy import GoodputPolicy, contended_shares
from steadystep_operator.allocation.ledger import Job, Ledger, charge
from steadystep_operator.allocation.preemption import Preemptor
from steadystep_operator.allocation.reservations import Reservations
from steadystep_operator.allocation.shortfall import shortfall
from steadystep_operator.allocation.snapshot import AllocatorConfig, Grant, Node, QuotaLimit, Request
from steadystep_operator.allocation.topology import Mask

_DEFAULT_CONFIG = AllocatorConfig()
_MOST_ROUNDS = 8
_MOST_DOMAINS_TRIED = 16
_MOST_ALTERNATIVES = 64  # kube-scheduler weighs at least 100 nodes, so it never overlooks the one that is preferred


def allocate(
    nodes: Sequence[Node],
    requests: Iterable[Request],
    quotas: Mapping[QuotaLimit, int] = MappingProxyType({}),
    config: AllocatorConfig = _DEFAULT_CONFIG,
) -> dict[str, Grant]:
    """`quotas` has what is left of each limit, in thousandths."""
    ledger = Ledger(nodes, sorted(requests, key=lambda one: one.precedence), quotas, config)
    for job in ledger.jobs:
        _drop_unwanted(ledger, job)
    preemptor = Preemptor(ledger)
    for _ in range(_MOST_ROUNDS):
        # One job's change may open a way for another that has had its turn.
        mark, reservations = len(ledger.journal), Reservations(ledger)
        for _, group in groupby(ledger.jobs, key=lambda job: job.request.priority):
            _Level(ledger, preemptor, reservations, [job for job in group if job.request.wanted]).share_out()
        if len(ledger.journal) == mark:
            break
        # The next round sees what the next allocation would, so that when rounds stop changing things, those do too.
        for job in ledger.jobs:
            job.settled = job.placed
    _pull_one_together(ledger)
    waiting = [job for job in ledger.jobs if not job.is_admitted and job.request.wanted >= job.request.minimum]
    places = places_in_queue([job for job in waiting if job.request.shares], ledger.tenant_gpus.tolist())
    grants = {job: _grant(ledger, job, reservations, places.get(job)) for job in ledger.jobs}
    return {job.request.key: _with_unplanned_room(ledger, job, grant) for job, grant in grants.items()}


def _drop_unwanted(ledger: Ledger, job: Job) -> None:
    request = job.request
    keep = request.wanted if request.wanted >= request.minimum else 0 if request.pausable else job.size
    ledger.shrink(job, keep)


class _Level:
    """The jobs of one priority, oldest first."""

    def __init__(self, ledger: Ledger, preemptor: Preemptor, reservations: Reservations, jobs: Sequence[Job]) -> None:
        self._ledger, self._preemptor, self._reservations = ledger, preemptor, reservations
        self._jobs = [job for job in jobs if job.request.wanted >= job.request.minimum]
        self._fair = fair_sizes(self._jobs, int(np.clip(ledger.free[0], 0, 2**40).sum()))
        self._in_vain: dict[object, int] = {}  # by kind of job: the journal's length when it last found nothing

    def share_out(self) -> None:
        ledger = self._ledger
        for job in self._jobs:
            if job.request.constraints.faulty:
                self._leave_faulty_nodes(job)
        # A job that has lost replicas is mended before a new one starts.
        waiting = [job for job in self._jobs if not job.is_admitted]
        new = [job for job in waiting if not job.placed]
        for job in [job for job in waiting if job.placed]:
            self._start(job)
        in_turn(new, lambda tenant: int(ledger.tenant_gpus[tenant]), self._start)
        running = [job for job in self._jobs if job.is_admitted]
        shares = contended_shares(ledger, running)
        for job in self._jobs:
            ledger.by_goodput[job.tenant] = job.tenant in shares
        growing = [job for job in running if job.size < job.request.wanted and not ledger.shares_by_goodput(job)]
        for job in growing:
            self._grow_freely(job, self._fair[job])
        poorest_first(growing, lambda tenant: int(ledger.tenant_gpus[tenant]), lambda job: job.size, self._grow_a_step)
        self._divide_by_goodput([job for job in running if ledger.shares_by_goodput(job)], shares)
        for job in running:  # one that lost a replica, and found no other, may be between two of its sizes
            ledger.shrink(job, job.at_most(job.size))

    def _start(self, job: Job) -> bool:
        if self._admit(job):
            return True
        if job.request.pausable:
            self._ledger.take(job, job.placed)
        if job.request.starving:
            self._reservations.reserve(job, _kind(job))
        return False

    def _leave_faulty_nodes(self, job: Job) -> None:
        """A job whose minimum fits nowhere else uses them like any other: its checks still repair what goes wrong."""
        ledger, mark, request = self._ledger, len(self._ledger.journal), job.request
        faulty = request.constraints.faulty
        ledger.take(job, [node for node in job.placed if ledger.nodes[node].name in faulty], by=job)
        if not (job.is_admitted or self._admit(job)):
            ledger.undo(mark)
            constraints = replace(request.constraints, faulty=frozenset())
            job.request = replace(request, constraints=constraints, suspect=request.suspect | faulty)

    def _divide_by_goodput(self, jobs: Sequence[Job], shares: Mapping[int, int]) -> None:
        ledger, policies = self._ledger, []
        for tenant in sorted(shares, key=lambda tenant: int(ledger.tenant_gpus[tenant])):
            own = [job for job in jobs if job.tenant == tenant]
            policies.append(GoodputPolicy(ledger, self._preemptor, self._reservations, own, shares[tenant]))
            # What it has beyond its share it keeps until a poorer namespace takes it.
            policies[-1].divide(max(shares[tenant], int(ledger.tenant_gpus[tenant])))
        for policy in policies:
            policy.use_free_room()

    def _admit(self, job: Job) -> bool:
        ledger, kind = self._ledger, ("minimum", _kind(job), job.request.minimum, tuple(job.placed))
        if self._in_vain.get(kind) == len(ledger.journal):
            return False
        size = max(self._fair[job], job.request.minimum)
        allowed = ledger.allowed(job) & ~self._reservations.closed_to(job)
        fits = min(ledger.room(job, allowed).sum(), ledger.quota_room(job)) >= job.request.minimum - job.size
        for domain in self._domains(job, allowed, size) if fits else ():
            for nodes, count in ((domain & ledger.steady, size), (domain, job.request.minimum)):
                chosen = ledger.choose_whole(job, count, nodes)
                if chosen:
                    ledger.give(job, chosen)
                    return True
        domains = self._domains(job, allowed, job.request.minimum) if self._preemptor.has_donors(job) else ()
        if any(self._preemptor.admit(job, domain) for domain in domains):
            return True
        self._in_vain[kind] = len(ledger.journal)
        return False

    def _domains(self, job: Job, allowed: Mask, size: int) -> Iterator[Mask]:
        """Where the job might go as a whole."""
        if not job.request.within or job.placed:
            yield allowed
            return
        domains = self._ledger.topology.domains(job.request.within, self._ledger.room(job, allowed), size)
        yield from islice((both for domain in domains if (both := domain & allowed).any()), _MOST_DOMAINS_TRIED)

    def _grow_freely(self, job: Job, size: int) -> bool:
        ledger = self._ledger
        chosen = ledger.choose_whole(job, size, ledger.allowed(job) & ledger.steady) if size > job.size else []
        ledger.give(job, chosen)
        return bool(chosen)

    def _grow_a_step(self, job: Job) -> bool:
        if job.size >= job.request.wanted:
            return False
        # Jobs come poorest first, so what one could not get, a later one of its kind cannot either.
        ledger, size = self._ledger, job.at_least(job.size + 1)
        kind = ("growth", _kind(job), size - job.size, job.placed[0] if job.request.within else None)
        if self._in_vain.get(kind) == len(ledger.journal):
            return False
        if self._grow_freely(job, size) or self._preemptor.grow(job, size, ledger.allowed(job) & ledger.steady):
            return True
        self._in_vain[kind] = len(ledger.journal)
        return False


def _kind(job: Job) -> object:
    """Equal for jobs that can use, and take, the same room."""
    request = job.request
    rights = (request.priority, request.preempts, request.pausable, request.namespace, tuple(request.charges.items()))
    caps = None if job.caps is None else (job.number if request.caps else tuple(job.placed))
    return tuple(job.needs), request.constraints, request.within, rights, caps, request.shares


def _pull_one_together(ledger: Ledger) -> None:
    """Move one job's farthest replica nearer to the rest. It goes first, so the job must be able to spare it."""
    for job in ledger.jobs:
        request = job.request
        is_undisturbed = job.size == len(request.held) and not job.taken_by and not request.releasing
        if ledger.shares_by_goodput(job):  # it moves only when its forecast says that the move repays its cost
            continue
        if not (request.movable and is_undisturbed and job.size - 1 in job.sizes and len(set(job.placed)) > 1):
            continue
        allowed = ledger.allowed(job) & ledger.steady & ~ledger.named(request.suspect)
        if not ledger.room(job, allowed).any():
            continue
        mark, far = len(ledger.journal), ledger.topology.farthest_first(job.placed)[0]
        ledger.take(job, [far], by=job)
        near, closeness = ledger.choose(job, 1, allowed), ledger.topology.closeness(job.placed)
        if near and closeness[near[0]] > closeness[far]:
            ledger.give(job, near)
            return
        ledger.undo(mark)


def _grant(ledger: Ledger, job: Job, reservations: Reservations, place: int | None) -> Grant:
    request = job.request
    placed = [ledger.nodes[node].name for node in job.placed]
    releases = _without(request.held, placed)
    planned = [ledger.number_of[name] for name in _without(placed, request.held)]
    taken = bool(releases) and job.taken_by is not None
    is_move = job.size >= len(request.held) or request.constraints.faulty.issuperset(releases)
    additions = _startable(ledger, job, planned) if planned else ()
    is_stuck = request.wakes_autoscaler and job.size < request.wanted
    return Grant(
        size=job.size,
        additions=additions,
        awaited=_without(_without(placed, request.held), additions) if planned else (),
        unused_room=int(ledger.room(job, ledger.allowed(job)).sum()) if is_stuck else 0,
        place=place,
        shortfall=shortfall(ledger, job, None if job.is_admitted else reservations.closed_to(job)),
        releases=releases,
        cause=None if not taken else "move" if is_move else "preemption",
    )


def _with_unplanned_room(ledger: Ledger, job: Job, grant: Grant) -> Grant:
    """What is free now, and still would be once every grant is carried out."""
    request = job.request
    if not (request.spares or (request.has_choice and grant.additions)):
        return grant
    allowed, spares = ledger.allowed(job) & ledger.steady & ~ledger.named(request.suspect), list[int]()
    allowed &= ledger.room(job, allowed, ledger.free_now) > 0
    if request.spares and job.size == len(request.held) and not grant.releases:
        spares = ledger.choose(job, min(request.spares, ledger.quota_room(job, ledger.quotas_now)), allowed)
        for free, quotas in ((ledger.free, ledger.quotas), (ledger.free_now, ledger.quotas_now)):
            charge(job, spares, 1, free, quotas)
    others = np.flatnonzero(ledger.room(job, allowed)) if request.has_choice else np.zeros(0, dtype=np.int64)
    others = others[:: -(-len(others) // _MOST_ALTERNATIVES) or 1]  # from all over the cluster
    names = [tuple(ledger.nodes[node].name for node in nodes) for nodes in (spares, others)]
    alternatives = tuple(dict.fromkeys((*names[1], *grant.additions, *names[0]))) if request.has_choice else ()
    return replace(grant, spares=names[0], alternatives=alternatives)


def _without(names: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    return () if tuple(names) == tuple(others[: len(names)]) else tuple((Counter(names) - Counter(others)).elements())


def _startable(ledger: Ledger, job: Job, planned: Sequence[int]) -> tuple[str, ...]:
    """Those of the planned replicas whose room is free already. A new job starts with its minimum, or waits."""
    nodes: list[int] = []
    for node, count in Counter(planned).items():
        nodes += [node] * min([count, *(int(ledger.free_now[row, node]) // need for row, need in job.needs)])
    nodes = nodes[: ledger.quota_room(job, ledger.quotas_now)]
    if not job.request.held and len(nodes) < job.request.minimum:
        return ()
    if job.request.sizes is not None:
        kept = job.size - len(planned)
        nodes = nodes[: max(0, job.at_most(kept + len(nodes)) - kept)]
    charge(job, nodes, 1, ledger.free_now, ledger.quotas_now)
    return tuple(ledger.nodes[node].name for node in nodes)
