"""What the operator keeps of a node."""

from collections.abc import Sequence
from dataclasses import dataclass

from steadystep_operator.allocation.snapshot import Node, Taint
from steadystep_operator.api.model import Json, unix_time
from steadystep_operator.kube.objects.resources import amounts

_BOOT_SECONDS = 600  # a node that turns ready this soon after it registered has not been away
_AUTOSCALER_TAINTS = ("karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler")


@dataclass(frozen=True)
class StoredNode:
    uid: str
    empty: Node  # as if it held no pods
    returned: float | None  # when it last came back from being not ready

    @property
    def is_draining(self) -> bool:
        """Or about to be: an eviction that a disruption budget refuses leaves no trace."""
        return self.empty.cordoned or any(taint.key in _AUTOSCALER_TAINTS for taint in self.empty.taints)

    def domain(self, topology_keys: Sequence[str]) -> tuple[str, ...]:
        return (*(self.empty.labels.get(key, "") for key in topology_keys), self.empty.name)


def read_node(body: Json) -> StoredNode:
    metadata, spec, status = body["metadata"], body.get("spec", {}), body.get("status", {})
    ready: Json = next((one for one in status.get("conditions", ()) if one["type"] == "Ready"), {})
    room = dict(amounts(status.get("allocatable")))
    node = Node(
        name=metadata["name"],
        free=room,
        capacity=room,
        labels=metadata.get("labels", {}),
        taints=tuple(Taint(one["key"], one.get("value", ""), one["effect"]) for one in spec.get("taints", ())),
        ready=ready.get("status") == "True",
        cordoned=spec.get("unschedulable", False),
        time_sliced=metadata.get("labels", {}).get("nvidia.com/gpu.replicas", "1") not in ("0", "1"),
    )
    since, created = unix_time(ready.get("lastTransitionTime")), unix_time(metadata.get("creationTimestamp"))
    has_returned = node.ready and since and created and since > created + _BOOT_SECONDS
    return StoredNode(metadata["uid"], node, since if has_returned else None)
