"""Says, in numbers, why a job has less than it wants."""

from collections import Counter

import numpy as np

from steadystep_operator.allocation.ledger import ANY_GPU, Job, Ledger
from steadystep_operator.allocation.topology import Counts, Mask
from steadystep_operator.plurals import count


def shortfall(ledger: Ledger, job: Job, closed: Mask | None) -> str | None:
    """`closed` are the nodes that others have reserved."""
    request, wish = job.request, f"wants {count(job.asked.wanted, 'replica')}, has {job.size}"
    if job.size >= job.asked.wanted:
        return None
    if request.sizes is not None and not job.sizes:
        return f"{wish}: it can run at no size from {request.minimum} to {job.asked.wanted}"
    if job.size >= request.wanted:
        return f"{wish}: it can run at no size from {job.size + 1} to {job.asked.wanted}"
    allowed = ledger.allowed(job)
    if request.within and not job.placed:
        domains = ledger.topology.domains(request.within, ledger.room(job, allowed), request.minimum)
        allowed = allowed & next(domains, False)
    room = ledger.room(job, allowed)
    missing = (request.wanted if job.is_admitted else request.minimum) - job.size
    if ledger.quota_room(job) < missing and ledger.quota_room(job) <= room.sum():
        why = _quota(ledger, job)
    elif closed is not None and room[~closed].sum() < missing <= room.sum():
        why = "the free room is set aside for a larger job that has waited longer"
    else:
        why = _nodes(ledger, job, allowed, room)
    possible = job.size + min(int(room.sum()), ledger.quota_room(job))
    if job.is_admitted and job.size < possible < (step := job.at_least(job.size + 1)):
        return f"{wish}: the next size that it can run at is {step}, and there is room for {possible}: {why}"
    if job.is_admitted and ledger.shares_by_goodput(job) and request.forecast:
        if possible > job.size and (room * ledger.steady).any():
            spare = possible - job.size
            return f"{wish}: GPUs are shared by goodput, and the {spare} more that fit would not repay a resize"
        return f"{wish}: GPUs are shared by goodput; {why}"
    if job.is_admitted:
        return f"{wish}: {why}"
    if ledger.nodes and (most := ledger.room_when_empty(job)) < request.minimum:
        why += f"; the cluster is too small: {_too_small(ledger, job, most)}"
    return f"needs at least {count(request.minimum, 'replica')}, and there is room for {possible}: {why}"


def _too_small(ledger: Ledger, job: Job, most: int) -> str:
    for row, need in job.needs:
        if ledger.resources[row] != ANY_GPU and (largest := int(ledger.without_pods[row].max())) < need:
            name = ledger.resources[row]
            field = " (gpusPerReplica)" if name == (job.request.gpu_resource or ledger.gpu_resource) else ""
            return f"a replica takes {need / 1000:.15g} {name}{field}, and no node has more than {largest / 1000:.15g}"
    return f"with no other pod, it would hold {count(most, 'replica')}"


def _quota(ledger: Ledger, job: Job) -> str:
    charges = {limit: need for limit, need in job.request.charges.items() if need and limit in ledger.quotas}
    limit = min(charges, key=lambda limit: (ledger.quotas[limit] // charges[limit], limit))
    left, need = max(0, ledger.quotas[limit]) / 1000, charges[limit] / 1000
    return f"quota {limit.quota} allows {left:.15g} more {limit.resource}, and a replica takes {need:.15g}"


def _nodes(ledger: Ledger, job: Job, allowed: Mask, room: Counts) -> str:
    eligible, excluded = ledger.exclusions(job)
    reasons = Counter(excluded)
    reasons[f"outside its {job.request.within}"] = int(np.count_nonzero(eligible & ~allowed))
    if job.is_admitted:
        reasons["not steady yet"] = int(np.count_nonzero(room * ~ledger.steady))
        allowed = allowed & ((room == 0) | ledger.steady)
    if job.caps is not None:
        capped = allowed & (ledger.below_caps(job) <= room)
        refused = capped & ledger.named(frozenset(job.request.caps))
        reasons["where the scheduler has refused its pod"] = int(np.count_nonzero(refused))
        reasons["with time-sliced GPUs, which take one worker of a job"] = int(np.count_nonzero(capped & ~refused))
        allowed = allowed & ~capped
    # Each node is counted once, under the first resource that it would run out of.
    for row, need in (one for one in job.needs if ledger.resources[one[0]] != ANY_GPU):
        short = allowed & (ledger.free[row] - need * room < need)
        reasons[f"with too little free {ledger.resources[row]}"] = int(np.count_nonzero(short))
        allowed = allowed & ~short
    counted = [f"{count(nodes, 'node')} {reason}" for reason, nodes in sorted(reasons.items()) if nodes]
    return ", ".join(counted) or "the cluster has no nodes"
