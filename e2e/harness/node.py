"""Process 1 of a node: `python -m e2e.harness.node STATE NUMBER`, in the node's own namespaces."""

import json
import os
import socket
import sys
from pathlib import Path

from e2e.harness.images import PAUSE_IMAGE
from e2e.harness.locations import TOOLS
from e2e.harness.network import CONTROL_PLANE_ADDRESS, Node
from e2e.harness.programs import run, spawn, succeeds, wait_for

# A kubelet writes these unless they already hold its values, and they belong to the whole machine.
_KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def run_node(state: Path, node: Node) -> None:
    home, logs, kubeconfig = state / node.name, state / "logs", f"--kubeconfig={state / 'kubeconfig'}"
    socket.sethostname(node.name)
    _mount_private_folders(home)
    spawn(logs / f"{node.name}-containerd.log", "containerd", f"--config={_configure_containerd(home, node)}")
    wait_for("containerd", lambda: succeeds("ctr", "version"))
    spawn(
        logs / f"{node.name}-kube-proxy.log",
        *("kube-proxy", kubeconfig, "--oom-score-adj=0"),
        # Zero leaves the machine's own settings alone.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    )
    spawn(
        logs / f"{node.name}-kubelet.log",
        *("kubelet", kubeconfig, f"--config={_configure_kubelet(home)}", f"--node-ip={node.address}"),
    )
    while True:
        os.wait()  # orphans come to process 1


def _mount_private_folders(home: Path) -> None:
    run("mount", "--make-rshared", "/")
    run("mount", "--types=tmpfs", "tmpfs", "/run")
    for name in ("lib", "log"):
        (home / name).mkdir(exist_ok=True)
        run("mount", "--bind", home / name, f"/var/{name}")
    for name, value in _KUBELET_SYSCTLS.items():
        real = Path("/proc/sys", name)
        if real.exists():
            stand_in = home / real.name
            stand_in.write_text(f"{value}\n")
            run("mount", "--bind", stand_in, real)


def _configure_containerd(home: Path, node: Node) -> Path:
    bridge = {
        "type": "bridge",
        "isDefaultGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "ranges": [[{"subnet": node.pod_range}]]},
    }
    (home / "cni").mkdir()
    (home / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}))
    path = home / "containerd.toml"
    path.write_text(f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
cni = {{ bin_dir = "{TOOLS / "lib/cni"}", conf_dir = "{home / "cni"}" }}
# Not to be had on every virtual machine.
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
""")
    return path


def _configure_kubelet(home: Path) -> Path:
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "clusterDNS": [CONTROL_PLANE_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        # Nothing outside the cluster's network can reach a kubelet.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        # The nodes share one machine, so none of them may manage its cgroups, memory or disk.
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        # Without pod cgroups, this feature crashes the kubelet when a pod that is starting is deleted by force.
        "featureGates": {"InPlacePodVerticalScaling": False},
        "evictionHard": {"memory.available": "10Mi", "nodefs.available": "0%", "imagefs.available": "0%"},
        "failCgroupV1": False,
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "oomScoreAdj": 0,
        "volumePluginDir": str(home / "flex-volumes"),
    }
    path = home / "kubelet.json"
    path.write_text(json.dumps(config))
    return path


if __name__ == "__main__":
    run_node(Path(sys.argv[1]), Node(int(sys.argv[2])))
