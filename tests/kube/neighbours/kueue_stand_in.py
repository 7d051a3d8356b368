"""Kueue's side of its protocol, played by hand on a real API server. Its CRDs here take any fields."""

import json
import time

from steadystep_operator.api.model import timestamp

GROUP = "kueue.x-k8s.io"
QUEUE = {f"{GROUP}/queue-name": "team"}


def definitions():
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1beta2", "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    kinds = (("Workload", "workloads", "Namespaced"), ("ResourceFlavor", "resourceflavors", "Cluster"))
    items = [
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{GROUP}"},
            "spec": {"group": GROUP, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
        }
        for kind, plural, scope in kinds
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def flavor(name, **spec):
    return json.dumps(
        {"apiVersion": f"{GROUP}/v1beta2", "kind": "ResourceFlavor", "metadata": {"name": name}, "spec": spec}
    )


def conditions_of(workload):
    return {one["type"]: one["status"] for one in workload.get("status", {}).get("conditions", ())}


def size_of(workload):
    return workload["spec"]["podSets"][0]["count"]


def admission(workload, flavor="default", updates=None, **more):
    """The patch of its status."""
    assignment = {"name": workload["spec"]["podSets"][0]["name"], "flavors": {"nvidia.com/gpu": flavor}, **more}
    checks = [{"name": "provisioning", "state": "Ready", "podSetUpdates": [updates]}] if updates else []
    admitted = {"clusterQueue": "shared", "podSetAssignments": [assignment]}
    return _patch(
        workload,
        {"QuotaReserved": True, "Admitted": True, "Evicted": False},
        admission=admitted,
        admissionChecks=checks,
    )


def eviction(workload, reason="Preempted"):
    return _patch(workload, {"Evicted": True}, reason)


def _patch(workload, conditions, reason="ByTheTest", **status):
    kept = [one for one in workload.get("status", {}).get("conditions", ()) if one["type"] not in conditions]
    common = {"reason": reason, "message": "for a more urgent Workload", "lastTransitionTime": timestamp(time.time())}
    return {
        "status": {
            "conditions": kept + [{"type": kind, "status": str(holds), **common} for kind, holds in conditions.items()],
            **status,
        }
    }
