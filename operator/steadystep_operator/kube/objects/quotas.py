"""ResourceQuotas, and what a pod counts for in them, by the API server's rules. Pure."""

from dataclasses import dataclass
from functools import lru_cache

from steadystep_operator.allocation.snapshot import QuotaLimit, Resources
from steadystep_operator.api.model import Json
from steadystep_operator.kube.objects.devices import DEVICES
from steadystep_operator.kube.objects.resources import amounts, pod_limits, pod_needs


@dataclass(frozen=True)
class Footprint:
    """One pod, as a quota sees it."""

    amounts: tuple[tuple[str, int], ...]  # by a quota's name for the resource, in thousandths
    scopes: frozenset[str]
    priority_class: str


@dataclass(frozen=True)
class Scope:
    """One condition on the pods that a quota counts."""

    name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()

    def covers(self, pod: Footprint) -> bool:
        if self.name != "PriorityClass":
            return self.name in pod.scopes
        if self.operator in ("In", "NotIn"):
            return (pod.priority_class in self.values) == (self.operator == "In")
        return bool(pod.priority_class) == (self.operator == "Exists")


@dataclass(frozen=True)
class Quota:
    namespace: str
    name: str
    scopes: tuple[Scope, ...]
    hard: Resources
    # Admission goes by the status, which a controller brings up to date in its own time.
    enforced: Resources
    used: Resources

    def charges(self, pod: Footprint) -> dict[QuotaLimit, int]:
        if not all(scope.covers(pod) for scope in self.scopes):
            return {}
        return {self.limit(resource): amount for resource, amount in pod.amounts if resource in self.hard}

    def limit(self, resource: str) -> QuotaLimit:
        return QuotaLimit(self.namespace, self.name, resource)


def read_quota(body: Json) -> Quota:
    spec, status = body.get("spec", {}), body.get("status", {})
    selected = (
        Scope(one["scopeName"], one["operator"], tuple(one.get("values", ())))
        for one in spec.get("scopeSelector", {}).get("matchExpressions", ())
    )
    return Quota(
        namespace=body["metadata"]["namespace"],
        name=body["metadata"]["name"],
        scopes=(*map(Scope, spec.get("scopes", ())), *selected),
        hard=amounts(spec.get("hard")),
        enforced=amounts(status.get("hard")),
        used=amounts(status.get("used")),
    )


def pod_footprint(spec: Json, default_class: str = "", devices: Resources | None = None) -> Footprint:
    scopes = {"NotTerminating" if spec.get("activeDeadlineSeconds") is None else "Terminating"}
    if _looks_across_namespaces(spec.get("affinity") or {}):
        scopes.add("CrossNamespacePodAffinity")
    requests, limits = tuple({**pod_needs(spec), **(devices or {})}.items()), tuple(pod_limits(spec).items())
    return _footprint(requests, limits, frozenset(scopes), str(spec.get("priorityClassName") or default_class))


@lru_cache(maxsize=4096)  # so that like pods share one
def _footprint(
    requests: tuple[tuple[str, int], ...], limits: tuple[tuple[str, int], ...], scopes: frozenset[str], class_name: str
) -> Footprint:
    counted = {"count/pods": 1000}
    for resource, amount in requests:
        if "/" not in resource or resource.endswith(DEVICES):
            counted[resource] = amount
        if resource != "pods":
            counted[f"requests.{resource}"] = amount
    counted |= {f"limits.{name}": amount for name, amount in limits if name in ("cpu", "memory", "ephemeral-storage")}
    is_best_effort = not counted.keys() & {"cpu", "memory", "limits.cpu", "limits.memory"}
    quality = "BestEffort" if is_best_effort else "NotBestEffort"
    return Footprint(tuple(sorted(counted.items())), scopes | {quality}, class_name)


def _looks_across_namespaces(affinity: Json) -> bool:
    terms: list[Json] = []
    for kind in ("podAffinity", "podAntiAffinity"):
        rules = affinity.get(kind) or {}
        terms += rules.get("requiredDuringSchedulingIgnoredDuringExecution") or ()
        terms += [one["podAffinityTerm"] for one in rules.get("preferredDuringSchedulingIgnoredDuringExecution") or ()]
    return any(term.get("namespaces") or term.get("namespaceSelector") is not None for term in terms)
