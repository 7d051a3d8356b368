"""Process 1 of the cluster: `python -m e2e.harness.boot STATE`, in new network, mount and PID namespaces.

When it ends, the kernel ends every process of the cluster and frees its networks and mounts.
"""

import os
import signal
import sys
from pathlib import Path

from e2e.harness.control_plane import start_control_plane
from e2e.harness.network import NODES, connect_nodes
from e2e.harness.programs import run, spawn

IN_OWN_PROCESS_TREE = ("--mount", "--pid", "--fork", "--kill-child", "--mount-proc")


def boot(state: Path) -> None:
    run("mount", "--types=tmpfs", "tmpfs", "/run")  # keeps the nodes' namespaces off the machine's list
    connect_nodes()
    start_control_plane(state)
    for node in NODES:
        spawn(
            state / "logs" / f"{node.name}.log",
            *("nsenter", f"--net=/run/netns/{node.name}", "unshare", "--uts", *IN_OWN_PROCESS_TREE),
            *(sys.executable, "-m", "e2e.harness.node", state, str(node.number)),
        )
    while os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL:
        pass  # a test has cut a node's power
    sys.exit("a part of the cluster has exited")


if __name__ == "__main__":
    boot(Path(sys.argv[1]))
