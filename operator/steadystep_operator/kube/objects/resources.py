"""Reads pod specs into the allocator's terms."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import lru_cache

from kubernetes.utils import parse_quantity

from steadystep_operator.allocation.snapshot import HOST_PORT, Constraints, Requirement, Resources, Terms, Toleration
from steadystep_operator.api.model import Json


@lru_cache(maxsize=1024)
def thousandths(quantity: str) -> int:
    with contextlib.suppress(ValueError, ArithmeticError):
        # The library also takes what no pod can ask for: less than nothing, NaN, and numbers of a million digits.
        if 0 <= (value := parse_quantity(quantity.strip())) < 1e150:  # type: ignore[no-untyped-call]
            return math.ceil(Decimal(value) * 1000)
    raise ValueError(f"{quantity!r} is not a quantity, such as 2, 500m or 16Gi")


def amounts(quantities: Mapping[str, object] | None) -> Counter[str]:
    return Counter({name: thousandths(str(quantity)) for name, quantity in (quantities or {}).items()})


def pod_needs(spec: Json) -> Resources:
    """What kube-scheduler counts against a node for this pod."""
    own = spec.get("resources") or {}
    # A pod's own limit stands in for a request only where no container has one.
    requests = {**amounts(own.get("limits")), **_of_containers(spec, _requests), **amounts(own.get("requests"))}
    return dict(Counter({**requests, "pods": 1000}) + amounts(spec.get("overhead")))


def host_ports(spec: Json) -> Resources:
    """Those that no other pod of its node can have. One on a single address is left to the scheduler."""
    ports = (port for container in spec["containers"] for port in container.get("ports") or ())
    return {
        f"{HOST_PORT}{number}/{port.get('protocol', 'TCP')}": 1000
        for port in ports
        if (number := port.get("containerPort" if spec.get("hostNetwork") else "hostPort"))
        and port.get("hostIP", "") in ("", "0.0.0.0")
    }


def pod_limits(spec: Json) -> Resources:
    overhead = amounts(spec.get("overhead"))
    return {
        name: limit + overhead[name]
        for name, limit in {**_of_containers(spec, _limits), **_limits(spec)}.items()
        if limit
    }


def pod_constraints(spec: Json) -> Constraints:
    required = [Requirement(key, "In", (value,)) for key, value in (spec.get("nodeSelector") or {}).items()]
    if spec.get("nodeName"):
        required.append(Requirement("metadata.name", "In", (spec["nodeName"],), on_name=True))
    terms = affinity_terms(spec)
    return Constraints(
        required=tuple(required),
        terms=read_terms(terms) if terms else None,
        tolerations=tuple(
            Toleration(one.get("key", ""), one.get("operator", "Equal"), one.get("value", ""), one.get("effect", ""))
            for one in spec.get("tolerations") or ()
        ),
    )


def affinity_terms(spec: Json) -> list[Json]:
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    return list(required.get("nodeSelectorTerms") or ())


def pod_affinity_terms(spec: Json, kind: str) -> list[Json]:
    """The required ones. `kind` is podAffinity or podAntiAffinity."""
    rules = (spec.get("affinity") or {}).get(kind) or {}
    return list(rules.get("requiredDuringSchedulingIgnoredDuringExecution") or ())


def depends_on_other_pods(spec: Json) -> bool:
    spreads = (one.get("whenUnsatisfiable") == "DoNotSchedule" for one in spec.get("topologySpreadConstraints") or ())
    return any(spreads) or any(pod_affinity_terms(spec, kind) for kind in ("podAffinity", "podAntiAffinity"))


def read_terms(terms: list[Json]) -> Terms:
    return tuple(map(_requirements, terms))


def narrow_affinity(spec: Json, kind: str, *alternatives: Json) -> None:
    """One of these requirements must hold too. `kind` is matchExpressions or matchFields."""
    before = affinity_terms(spec) or [{}]
    terms = [{**term, kind: [*(term.get(kind) or ()), one]} for one in alternatives for term in before]
    affinity = spec.get("affinity") or {}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    spec["affinity"] = {**affinity, "nodeAffinity": {**(affinity.get("nodeAffinity") or {}), **required}}


def _requirements(term: Json) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(str(one["key"]), one["operator"], tuple(map(str, one.get("values") or ())), kind == "matchFields")
        for kind in ("matchExpressions", "matchFields")
        for one in term.get(kind) or ()
    )


def _of_containers(spec: Json, read: Callable[[Json], Counter[str]]) -> Resources:
    """All together, or the largest init container."""
    running, starting = Counter[str](), Counter[str]()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += read(container)
        else:
            starting |= running + read(container)
    for container in spec["containers"]:
        running += read(container)
    return running | starting


def _requests(holder: Json) -> Counter[str]:
    resources = holder.get("resources") or {}
    return amounts({**(resources.get("limits") or {}), **(resources.get("requests") or {})})


def _limits(holder: Json) -> Counter[str]:
    return amounts((holder.get("resources") or {}).get("limits"))
