"""Faults in the networks and on the disks of the harness's own nodes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from e2e.harness.access import Access
from e2e.harness.network import NODES
from e2e.harness.power import holder_of
from e2e.harness.programs import run


@contextmanager
def high_ports_closed(access: Access) -> Iterator[None]:
    """To new connections from other nodes, as a security group might have them."""
    with ExitStack() as cleanup:
        for node in NODES:
            iptables = ("nsenter", f"--target={holder_of(access, node).pid}", "--net", "iptables")
            rule = f"FORWARD -i eth0 -d {node.pod_range} -p tcp --syn --dport 32768:65535 -j DROP".split()
            run(*iptables, "--insert", *rule)
            cleanup.callback(run, *iptables, "--delete", *rule)
        yield


def folder_of_each_node(access: Access, name: str) -> str:
    """A host path that is another folder on each node."""
    for node in NODES:
        (folder := access.kubeconfig.parent / node.name / "lib" / name).mkdir()
        folder.chmod(0o777)
    return f"/var/lib/{name}"
