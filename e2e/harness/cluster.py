"""Starts, finds and removes a three-node cluster on this machine."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from e2e.harness.access import Access
from e2e.harness.boot import IN_OWN_PROCESS_TREE
from e2e.harness.image_store import copy_store
from e2e.harness.locations import CACHE, REPOSITORY
from e2e.harness.network import NODES
from e2e.harness.programs import HarnessError, succeeds, wait_for

GPU_RESOURCE = "nvidia.com/gpu"
GPUS_PER_NODE = 2
_VOLUMES = 16  # a claim that is deleted does not give its volume back


class LocalCluster:
    def __init__(self, name: str) -> None:
        self._state = CACHE / "clusters" / name
        self._pid_file = self._state / "pid"
        self._boot = ("-m", "e2e.harness.boot", str(self._state))
        self.logs = self._state / "logs"
        self.volumes = self._state / "volumes"

    def start(self, *, outlive_us: bool) -> Access:
        self.remove()
        self._state.mkdir(parents=True, mode=0o700)
        self.logs.mkdir()
        for node in NODES:
            (self._state / node.name / "lib").mkdir(parents=True)
            copy_store(self._state / node.name / "lib/containerd")
        # The death signal takes the cluster down even if we are killed.
        tie = () if outlive_us else ("setpriv", "--pdeathsig=KILL")
        with (self.logs / "boot.log").open("wb") as log:
            process = subprocess.Popen(
                [*tie, "unshare", "--net", *IN_OWN_PROCESS_TREE, sys.executable, *self._boot],
                cwd=REPOSITORY,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._pid_file.write_text(str(process.pid))
        # It is written inside the new network, so no client can run before that exists.
        wait_for("the cluster's kubeconfig", lambda: self._check(process) and (self._state / "kubeconfig").exists())
        access = self.access()
        ready = ("kubectl", "wait", "--for=condition=Ready", "--timeout=5s", *(f"node/{node.name}" for node in NODES))
        wait_for("the nodes to be ready", lambda: self._check(process) and succeeds(*access.command(*ready)))
        _declare_gpus(access)
        self._provide_volumes(access)
        return access

    def access(self) -> Access:
        if not (process := self._process()):
            raise HarnessError("no cluster is up: run `make cluster`")
        return Access(self._state / "kubeconfig", ("nsenter", f"--target={process.pid}", "--net"))

    def remove(self) -> None:
        if process := self._process():
            # Process 1 of a namespace is the last in it to go.
            for each in (*process.children(), process):
                _kill(each)
        self._remove_cgroups()
        if self._state.exists():
            shutil.rmtree(self._state)

    def _process(self) -> psutil.Process | None:
        """The cluster's `unshare`, unless its number has since gone to another process."""
        try:
            process = psutil.Process(int(self._pid_file.read_text()))
            return process if tuple(process.cmdline()[-len(self._boot) :]) == self._boot else None
        except (FileNotFoundError, ValueError, psutil.NoSuchProcess):
            return None

    def _check(self, process: subprocess.Popen[bytes]) -> bool:
        if process.poll() is None:
            return True
        ends = (f"--- {log.name}\n{log.read_text(errors='replace')[-1500:]}" for log in sorted(self.logs.iterdir()))
        raise HarnessError("the cluster did not start:\n" + "\n".join(ends))

    def _remove_cgroups(self) -> None:
        """runc had no chance to remove those of the containers that were still running."""
        root = Path("/sys/fs/cgroup")
        parents = [*root.glob("k8s.io"), *root.glob("*/k8s.io")]
        containers = [task.name for task in self._state.glob("*/lib/containerd/*.task/k8s.io/*")]
        for folder in [parent / container for parent in parents for container in containers] + parents:
            with contextlib.suppress(OSError):  # already gone, or a parent that is still in use
                folder.rmdir()

    def _provide_volumes(self, access: Access) -> None:
        """All nodes see the machine's files, so a host path is shared storage."""
        for number in range(1, _VOLUMES + 1):
            folder = self.volumes / f"volume-{number}"
            folder.mkdir(parents=True)
            folder.chmod(0o777)
            spec = {
                "accessModes": ["ReadWriteMany", "ReadWriteOnce"],
                "capacity": {"storage": "1Ti"},
                "hostPath": {"path": str(folder)},
            }
            access.apply(
                {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": folder.name}, "spec": spec}
            )


def _declare_gpus(access: Access) -> None:
    """Only a count: the scheduler and the kubelets enforce it, and the trainer finds no device."""
    gpus = {GPU_RESOURCE: str(GPUS_PER_NODE)}
    patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
    for node in NODES:
        access.kubectl("patch", "node", node.name, "--subresource=status", "--type=merge", f"--patch={patch}")


def _kill(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
        wait_for("the cluster to end", lambda: process.status() == psutil.STATUS_ZOMBIE)
