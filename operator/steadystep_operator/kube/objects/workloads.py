"""What the operator keeps of a Workload, the unit that Kueue admits. Pure."""

import hashlib
import json
from dataclasses import dataclass

from steadystep_operator.api.model import Json, unix_time
from steadystep_operator.api.names import KIND
from steadystep_operator.api.reasons import Problem

KUEUE = "kueue.x-k8s.io"
KUEUE_VERSION = "v1beta2"


@dataclass(frozen=True)
class Workload:
    namespace: str
    name: str
    uid: str
    job_uid: str
    replicas: int
    holds: frozenset[str] = frozenset()  # the types of its conditions that are true
    is_reserved: bool = False  # it has quota
    eviction: Problem | None = None  # not yet answered by a new admission
    waits_for: str = ""  # in Kueue's words
    flavors: tuple[str, ...] = ()
    updates: str = "[]"  # what its admission checks add to pods, as JSON
    has_topology: bool = False

    @property
    def placement(self) -> str:
        """The same for two whose pods could stand in for each other."""
        return hashlib.sha256(repr((self.flavors, self.updates)).encode()).hexdigest()[:8]

    @property
    def is_admitted(self) -> bool:
        return self.is_reserved and "Admitted" in self.holds and self.eviction is None and "Finished" not in self.holds


def read_workload(body: Json) -> Workload | None:
    """None unless it is a TrainingJob's."""
    metadata, status = body["metadata"], body.get("status", {})
    owners = metadata.get("ownerReferences", ())
    job_uid = next((one["uid"] for one in owners if one["kind"] == KIND and one.get("controller")), None)
    if job_uid is None or "deletionTimestamp" in metadata:
        return None
    conditions = {one["type"]: one for one in status.get("conditions", ())}
    true = {
        kind: unix_time(one["lastTransitionTime"]) or 0 for kind, one in conditions.items() if one["status"] == "True"
    }
    is_evicted = "Evicted" in true and true["Evicted"] >= true.get("QuotaReserved", 0)
    assignments = (status.get("admission") or {}).get("podSetAssignments", ())
    checks = status.get("admissionChecks", ())
    pending = (f"admission check {one['name']}: {one.get('message', '')}" for one in checks if one["state"] != "Ready")
    return Workload(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        job_uid=job_uid,
        replicas=body["spec"]["podSets"][0].get("count", 1),
        holds=frozenset(true),
        is_reserved=bool(status.get("admission")),
        eviction=Problem(conditions["Evicted"]["reason"], conditions["Evicted"].get("message", ""))
        if is_evicted
        else None,
        waits_for=next(pending, "")
        if "QuotaReserved" in true
        else conditions.get("QuotaReserved", {}).get("message", ""),
        flavors=tuple(sorted({flavor for one in assignments for flavor in one.get("flavors", {}).values()})),
        updates=json.dumps([update for one in checks for update in one.get("podSetUpdates", ())], sort_keys=True),
        has_topology=any(one.get("topologyAssignment") or one.get("delayedTopologyRequest") for one in assignments),
    )
