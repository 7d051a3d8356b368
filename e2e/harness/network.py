"""The test cluster's network: a bridge beside the control plane, and a namespace for each node. It has no way out."""

from dataclasses import dataclass

from e2e.harness.programs import run

# From the range that RFC 2544 sets aside for tests.
CONTROL_PLANE_ADDRESS = "198.18.0.1"
SERVICE_RANGE = "198.19.0.0/24"
API_SERVICE_ADDRESS = "198.19.0.1"


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self) -> str:
        return f"node-{self.number}"

    @property
    def address(self) -> str:
        return f"198.18.0.{10 + self.number}"

    @property
    def pod_range(self) -> str:
        return f"198.19.{self.number}.0/24"


NODES = (Node(1), Node(2), Node(3))


def connect_nodes() -> None:
    """Must run in the control plane's own, new network namespace."""
    _ip("link set lo up", "link add nodes up type bridge", f"address add {CONTROL_PLANE_ADDRESS}/24 dev nodes")
    for node in NODES:
        _ip(
            f"netns add {node.name}",
            f"link add {node.name} up master nodes type veth peer name eth0 netns {node.name}",
            _route_to_pods(node),
        )
        _ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {node.address}/24 dev eth0",
            f"route add default via {CONTROL_PLANE_ADDRESS}",
            *(_route_to_pods(peer) for peer in NODES if peer != node),
            inside=node,
        )


def _route_to_pods(node: Node) -> str:
    return f"route add {node.pod_range} via {node.address}"


def _ip(*commands: str, inside: Node | None = None) -> None:
    run("ip", *(("-netns", inside.name) if inside else ()), "-batch", "-", stdin="\n".join(commands) + "\n")
