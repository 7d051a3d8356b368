"""Takes a node of the harness's own cluster down without warning. It does not come back."""

import psutil

from e2e.harness.access import Access
from e2e.harness.network import NODES, Node
from e2e.harness.programs import run


def is_own_cluster(access: Access) -> bool:
    return (access.kubeconfig.parent / "pid").is_file() and (access.kubeconfig.parent / NODES[0].name).is_dir()


def cut_power(access: Access, name: str) -> None:
    (node,) = (node for node in NODES if node.name == name)
    # The link goes first, so that no peer is told of closed connections.
    run("nsenter", f"--target={_cluster(access).pid}", "--net", "ip", "link", "set", node.name, "down")
    holder_of(access, node).kill()  # and with it the node's process 1, and so all its others


def holder_of(access: Access, node: Node) -> psutil.Process:
    """The parent of the node's process 1, which is in the node's network."""
    (boot,), arguments = _cluster(access).children(), [str(access.kubeconfig.parent), str(node.number)]
    (holder,) = (child for child in boot.children() if child.cmdline()[-2:] == arguments)
    return holder


def _cluster(access: Access) -> psutil.Process:
    return psutil.Process(int((access.kubeconfig.parent / "pid").read_text()))
