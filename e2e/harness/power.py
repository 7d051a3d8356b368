"""Takes a node of the harness's own cluster down without warning. It does not come back."""

import psutil

from e2e.harness.access import Access
from e2e.harness.network import NODES
from e2e.harness.programs import run


def is_own_cluster(access: Access) -> bool:
    return (access.kubeconfig.parent / "pid").is_file() and (access.kubeconfig.parent / NODES[0].name).is_dir()


def cut_power(access: Access, name: str) -> None:
    state, (node,) = access.kubeconfig.parent, (node for node in NODES if node.name == name)
    cluster = psutil.Process(int((state / "pid").read_text()))
    # The link goes first, so that no peer is told of closed connections.
    run("nsenter", f"--target={cluster.pid}", "--net", "ip", "link", "set", node.name, "down")
    (boot,) = cluster.children()
    (holder,) = (child for child in boot.children() if child.cmdline()[-2:] == [str(state), str(node.number)])
    holder.kill()  # and with it the node's process 1, and so all its others
