"""`python -m e2e`: what `make e2e` and the `make cluster` targets run."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from e2e.harness.access import Access
from e2e.harness.cluster import GPUS_PER_NODE, LocalCluster
from e2e.harness.images import LOCAL_IMAGES, Images
from e2e.harness.locations import REPOSITORY
from e2e.harness.machine import local_machine
from e2e.harness.network import NODES
from e2e.harness.programs import HarnessError, prefer_fetched_tools, require
from e2e.harness.release import install_chart, refuse_if_installed, remove_chart
from e2e.images import BUILDERS, prepare_images

_CLIENTS = ("helm", "kubectl", "prometheus")
_SERVERS = ("coredns", "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "openssl")
_NODE_PROGRAMS = (
    "containerd",
    "ctr",
    "ip",
    "iptables",
    "kube-proxy",
    "kubelet",
    "nsenter",
    "runc",
    "setpriv",
    "unshare",
)
_PROGRAMS = (*_CLIENTS, *BUILDERS, *_SERVERS, *_NODE_PROGRAMS)

# Two, so that a test run leaves alone the one that someone is playing with.
_TEST_CLUSTER = LocalCluster("test")
_PLAYGROUND = LocalCluster("playground")


def test_on_own_cluster(pytest_arguments: Sequence[str]) -> int:
    with local_machine(*_PROGRAMS), ExitStack() as cleanup:
        cleanup.callback(_TEST_CLUSTER.remove)
        return _pytest(_bring_up(_TEST_CLUSTER, outlive_us=False), pytest_arguments)


def test_on_given_cluster(kubeconfig: Path, images: Images, pytest_arguments: Sequence[str]) -> int:
    require(*_CLIENTS)
    if not kubeconfig.is_file():
        raise HarnessError(f"{kubeconfig}: no such kubeconfig")
    if not images.operator or not images.trainer:
        raise HarnessError("name the images that this cluster can pull, in E2E_OPERATOR_IMAGE and E2E_TRAINER_IMAGE")
    access = Access(kubeconfig.resolve())
    refuse_if_installed(access)
    try:
        install_chart(access, images)
        return _pytest(access, pytest_arguments)
    finally:
        remove_chart(access)


def start_playground() -> int:
    with local_machine(*_PROGRAMS), ExitStack() as cleanup:
        cleanup.callback(_PLAYGROUND.remove)
        _bring_up(_PLAYGROUND, outlive_us=True)
        cleanup.pop_all()
    print(f"""
The cluster is up, with Steadystep installed: {len(NODES)} nodes, each with {GPUS_PER_NODE} GPUs that are only a count.

    make cluster-shell      # a shell in the cluster's network, with kubectl set up. In it:
    kubectl apply -f examples/cluster.yaml
    kubectl scale trainingjob gpt --replicas 4
    kubectl get trainingjobs --watch

Claims are folders in {_PLAYGROUND.volumes}, and the cluster's own logs are in {_PLAYGROUND.logs}.
`make cluster-down` removes all of it.""")
    return 0


def enter_playground(command: Sequence[str]) -> int:
    path = f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    words = _PLAYGROUND.access().command(path, *(command or [os.environ.get("SHELL", "sh")]))
    os.execvp(words[0], words)


def _bring_up(cluster: LocalCluster, *, outlive_us: bool) -> Access:
    prepare_images()
    print("Starting the cluster", flush=True)
    access = cluster.start(outlive_us=outlive_us)
    print("Installing the chart", flush=True)
    install_chart(access, LOCAL_IMAGES)
    return access


def _pytest(access: Access, arguments: Sequence[str]) -> int:
    pytest = (sys.executable, "-m", "pytest", "e2e/tests", f"--kubeconfig={access.kubeconfig}", *arguments)
    # In a session of its own it gets one interrupt, ours, and can finish cleaning up before we go on.
    with subprocess.Popen(access.command(*pytest), cwd=REPOSITORY, start_new_session=True) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            process.wait()
            raise


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m e2e")
    actions = parser.add_subparsers(dest="action", required=True)
    test = actions.add_parser("test", help="run the cluster tests; other arguments go to pytest")
    test.add_argument("--kubeconfig", type=Path, help="use this cluster, and start none")
    test.add_argument("--operator-image", help="with --kubeconfig")
    test.add_argument("--trainer-image", help="with --kubeconfig")
    actions.add_parser("up", help="start a cluster with Steadystep, and leave it running")
    actions.add_parser("enter", help="run a command or a shell there").add_argument("command", nargs=argparse.REMAINDER)
    actions.add_parser("down", help="remove it")
    options, rest = parser.parse_known_args()
    if rest and options.action != "test":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")

    prefer_fetched_tools()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        match options.action:
            case "test" if options.kubeconfig:
                images = Images(options.operator_image, options.trainer_image)
                return test_on_given_cluster(options.kubeconfig, images, rest)
            case "test":
                return test_on_own_cluster(rest)
            case "up":
                return start_playground()
            case "enter":
                return enter_playground(options.command)
            case _:
                _PLAYGROUND.remove()
                return 0
    except HarnessError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
