"""`steadystep doctor --cluster`."""

import json
import signal
import subprocess
import sys

import pytest
import yaml

from e2e.harness.faults import folder_of_each_node, high_ports_closed
from e2e.harness.power import is_own_cluster
from e2e.harness.programs import wait_for
from e2e.tests.jobs import EXAMPLE

COMMAND = (sys.executable, "-m", "steadystep_operator.cli.main", "doctor", "--cluster", "--output=json")


@pytest.fixture
def doctor(restricted, editors_kubeconfig):
    """Starts one. Whatever becomes of it, it must leave nothing."""
    command = (*COMMAND, f"--kubeconfig={editors_kubeconfig}", f"--namespace={restricted.name}")
    yield lambda *options: subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True)
    assert restricted.get("trainingjobs,pvc", "--selector=steadystep.dev/doctor")["items"] == []
    wait_for("its pods and services to go", lambda: not restricted.get("pods,services")["items"])


@pytest.fixture
def new_claim(pytestconfig):
    return [f"--storage-class={name}" for name in filter(None, [pytestconfig.getoption("storage_class")])]


@pytest.fixture
def own_nodes(access):
    if not is_own_cluster(access):
        pytest.skip("faults are planted only in the harness's own nodes")


def findings(process, expect):
    output, _ = process.communicate()
    assert process.returncode == expect, output
    print(output)
    return json.loads(output)["findings"]


def failures(process):
    failed = [finding for finding in findings(process, expect=1) if finding["status"] == "failed"]
    assert all(finding["advice"] for finding in failed)
    return {finding["check"]: finding["message"] for finding in failed}


def test_it_passes_across_two_nodes(doctor, restricted, new_claim):
    process, nodes = doctor(*new_claim), set()

    def note_nodes():
        pods = restricted.get("pods")["items"]
        training = [pod for pod in pods if pod["spec"]["containers"][0]["command"][-1] == "train"]
        nodes.update(pod["spec"]["nodeName"] for pod in training if "nodeName" in pod["spec"])
        return len(nodes) == 2 or process.poll() is not None

    wait_for("the job to be on two nodes", note_nodes, timeout=400, interval=2)
    found = findings(process, expect=0)

    assert {one["node"] for one in found if one["check"] == "storage"} == nodes
    assert len(nodes) == 2
    for check in ("compiler", "ports", "storage", "renames", "training"):
        assert {one["status"] for one in found if one["check"] == check} == {"ok"}
    assert found[-1]["facts"]["worldSizes"] == [1, 2, 1, 2, 1]


@pytest.mark.usefixtures("own_nodes")
def test_it_names_storage_that_is_not_shared(doctor, restricted, access):
    path, size = folder_of_each_node(access, restricted.name), {"storage": "1Gi"}
    both = {"accessModes": ["ReadWriteMany"], "storageClassName": restricted.name}
    volume = {**both, "capacity": size, "hostPath": {"path": path}}
    access.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": restricted.name}, "spec": volume}
    )

    failed = failures(doctor(f"--storage-class={restricted.name}"))

    assert list(failed) == ["storage"]
    assert failed["storage"].startswith("not shared")


@pytest.mark.usefixtures("own_nodes")
def test_it_names_a_blocked_port(doctor, access):
    with high_ports_closed(access):
        failed = failures(doctor())

    assert list(failed) == ["ports"]
    assert "is blocked: timed out" in failed["ports"]


@pytest.mark.usefixtures("own_nodes")
def test_it_names_a_missing_device(doctor, tmp_path):
    """With the variable that the operator would set, but for the chart's allowCpuFallback."""
    _claim, job = yaml.safe_load_all(EXAMPLE.read_text())
    del job["spec"]["checkpoint"], job["spec"]["learningRate"]
    trainer = {"name": "trainer", "env": [{"name": "STEADYSTEP_INTERNAL_NEEDS_GPU", "value": "1"}]}
    job["spec"]["template"] = {"spec": {"containers": [trainer]}}
    (tmp_path / "job.json").write_text(json.dumps(job))

    failed = failures(doctor(f"--job={tmp_path / 'job.json'}"))

    assert list(failed) == ["device"]
    assert failed["device"].startswith("no GPU was found")


def test_ctrl_c_leaves_nothing(doctor, restricted, new_claim):
    with doctor(*new_claim) as process:
        wait_for("a pod", lambda: restricted.get("pods")["items"])
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
