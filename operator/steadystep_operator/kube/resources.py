"""Reads nodes and pod specs into the allocator's terms."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from steadystep_operator.allocation.snapshot import Constraints, Node, Requirement, Resources, Taint, Toleration

Json = dict[str, Any]

_QUANTITY = re.compile(r"(\+?(?:[0-9]{1,30}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)([KMGTPE]i|[numkMGTPE])?")
_SUFFIXES = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)},
    **{f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
}


def thousandths(quantity: object) -> int:
    parts = _QUANTITY.fullmatch(str(quantity).strip())
    if parts is None:
        raise ValueError(f"{quantity!r} is not a quantity, such as 2, 500m or 16Gi")
    return math.ceil(Decimal(parts[1]) * _SUFFIXES[parts[2] or ""] * 1000)


def read_node(body: Json) -> Node:
    """The node as if it held no pods."""
    spec, status = body.get("spec", {}), body.get("status", {})
    return Node(
        name=body["metadata"]["name"],
        free=_amounts(status.get("allocatable")),
        labels=body["metadata"].get("labels", {}),
        taints=tuple(Taint(one["key"], one.get("value", ""), one["effect"]) for one in spec.get("taints", ())),
        ready=any(one["type"] == "Ready" and one["status"] == "True" for one in status.get("conditions", ())),
        cordoned=spec.get("unschedulable", False),
    )


def pod_needs(spec: Json) -> Resources:
    """What kube-scheduler counts against a node for this pod."""
    running, starting = Counter[str](), Counter[str]()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += _requests(container)
        else:
            starting |= running + _requests(container)
    for container in spec["containers"]:
        running += _requests(container)
    needs = Counter({**(running | starting), **_requests(spec), "pods": 1000})
    return dict(needs + _amounts(spec.get("overhead")))


def pod_constraints(spec: Json) -> Constraints:
    required = [Requirement(key, "In", (value,)) for key, value in (spec.get("nodeSelector") or {}).items()]
    if spec.get("nodeName"):
        required.append(Requirement("metadata.name", "In", (spec["nodeName"],), on_name=True))
    terms = affinity_terms(spec)
    return Constraints(
        required=tuple(required),
        terms=tuple(map(_requirements, terms)) if terms else None,
        tolerations=tuple(
            Toleration(one.get("key", ""), one.get("operator", "Equal"), one.get("value", ""), one.get("effect", ""))
            for one in spec.get("tolerations") or ()
        ),
    )


def affinity_terms(spec: Json) -> list[Json]:
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    return list(required.get("nodeSelectorTerms") or ())


def _requirements(term: Json) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(str(one["key"]), one["operator"], tuple(map(str, one.get("values") or ())), kind == "matchFields")
        for kind in ("matchExpressions", "matchFields")
        for one in term.get(kind) or ()
    )


def _requests(holder: Json) -> Counter[str]:
    resources = holder.get("resources") or {}
    return _amounts({**(resources.get("limits") or {}), **(resources.get("requests") or {})})


def _amounts(quantities: Mapping[str, object] | None) -> Counter[str]:
    return Counter({name: thousandths(quantity) for name, quantity in (quantities or {}).items()})
