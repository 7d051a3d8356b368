"""Takes nothing from a job for a pod that the scheduler might refuse, until probes show otherwise. Pure."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from steadystep_operator.allocation.snapshot import Grant, Request
from steadystep_operator.kube.capacity.demand import Demand

_MOST_ALLOCATIONS = 4

Grants = dict[str, Grant]


def proven_grants(
    requests: Sequence[Request], demands: Mapping[str, Demand], allocate: Callable[[Sequence[Request]], Grants]
) -> Grants:
    """A job without proof is held to the room that is free, and its grant names the nodes to probe."""
    grants, first = allocate(requests), Grants()
    doubtful = [one for one in requests if one.key in demands and demands[one.key].needs_proof]
    for left in reversed(range(_MOST_ALLOCATIONS - 1) if doubtful else ()):
        losers = [(one, grants[one.key].releases) for one in requests if grants[one.key].cause]
        unproven = [one for one in doubtful if _lacks_proof(one, grants[one.key], demands[one.key].proven, losers)]
        if not unproven:
            break
        first |= {one.key: grants[one.key] for one in unproven}
        # What these jobs now leave alone may tempt the next.
        held_back = unproven if left else [one for one in doubtful if one in unproven or not grants[one.key].awaited]
        limited = {one.key: _held_to_free_room(one, grants[one.key]) for one in held_back}
        requests, doubtful = (
            [limited.get(one.key, one) for one in requests],
            [one for one in doubtful if one not in unproven],
        )
        grants = allocate(requests)
    for key, wished in first.items():
        if not grants[key].additions:  # or those pods go first, since they would meet the probes
            grants[key] = replace(grants[key], probes=(*wished.additions, *wished.awaited))
    return grants


def _lacks_proof(
    request: Request, grant: Grant, proven: Mapping[str, int], losers: Sequence[tuple[Request, tuple[str, ...]]]
) -> bool:
    planned = Counter((*grant.additions, *grant.awaited))
    if all(count + request.held.count(node) <= proven.get(node, 0) for node, count in planned.items()):
        return False
    if _restarts_to_grow(request):
        return True
    return bool(grant.awaited) and any(
        other is not request and (planned.keys() & set(nodes) or request.charges.keys() & other.charges.keys())
        for other, nodes in losers
    )


def _held_to_free_room(request: Request, grant: Grant) -> Request:
    held = min(len(request.held), request.wanted)
    size = held + len(grant.additions)
    size = held if size < request.minimum or _restarts_to_grow(request) else size
    return replace(
        request, wanted=size, minimum=max(1, min(size, request.minimum)), sizes=None if size == held else request.sizes
    )


def _restarts_to_grow(request: Request) -> bool:
    """Then it is the job itself that would lose its pods in vain."""
    return request.sizes is not None and bool(request.held)
