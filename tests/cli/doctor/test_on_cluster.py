"""`steadystep doctor --cluster`, as far as it gets with no kubelets. e2e/tests has the rest."""

import contextlib
import json
import os

import pytest

from steadystep.contract.doctor import Finding
from steadystep_operator.cli.doctor.report import Report, describe
from support.apiserver import eventually
from support.documents import job_document, template
from support.forked import ForkedCommand
from support.operator_rig import variables_of


@contextlib.contextmanager
def doctor(scene, log, *options):
    variables = {**os.environ, "KUBECONFIG": str(scene.server.kubeconfig()), "NO_PROXY": "*", "no_proxy": "*"}
    command = ForkedCommand(["doctor", "--cluster", f"--namespace={scene.namespace}", *options], log, variables)
    try:
        yield command
    finally:
        command.kill()
        command.wait()


def test_its_probes_take_a_jobs_template_to_two_nodes_and_a_failure_is_told(scene, tmp_path):
    for name in "ab":
        scene.add_node(name, gpus=8)
    scene.add_claim()
    own = template(env=[{"name": "NCCL_IB_HCA", "value": "mlx5"}], args=["--mine"])
    (tmp_path / "job.json").write_text(
        json.dumps(job_document(template=own, gpusPerReplica=2, checkpoint={"claimName": "runs"}))
    )

    def both_pods():
        pods = scene.server.request("GET", f"{scene.core}/pods")["items"]
        return len(pods) == 2 and pods

    def jobs():
        return scene.server.request("GET", scene.jobs)["items"]

    with doctor(scene, tmp_path / "log", f"--job={tmp_path / 'job.json'}") as command:
        pods = eventually(both_pods, (tmp_path / "log").read_text)
        assert set(map(scene.node_of, pods)) == {"a", "b"}
        for pod in pods:
            (trainer,) = pod["spec"]["containers"]
            assert (trainer["image"], trainer["resources"]["limits"]) == (
                "registry.example/lm:1",
                {"nvidia.com/gpu": "2"},
            )
            assert variables_of(pod)["NCCL_IB_HCA"] == "mlx5"
            assert not trainer.get("args")
        scene.end(pods[0], 1, message="No module named \x1b[2Jsteadystep")
        eventually(lambda: not jobs(), (tmp_path / "log").read_text)
        for pod in pods:
            scene.vanish(pod)  # nothing here collects garbage
        assert command.wait() == 1

    text = " ".join((tmp_path / "log").read_text().split())
    assert "job failed on a: BackoffLimitExceeded" in text or "job failed on b: BackoffLimitExceeded" in text
    assert "No module named \\x1b[2Jsteadystep What to do: Read its output. An image needs this release" in text
    assert (
        "deletionTimestamp" not in scene.server.request("GET", f"{scene.core}/persistentvolumeclaims/runs")["metadata"]
    )


@pytest.mark.unit
def test_what_both_nodes_find_is_said_once_and_no_message_can_pass_for_a_finding():
    def on(node, check, status, message):
        return Finding(node=node, check=check, status=status, message=message)

    findings = [on(node, "torch", "ok", "2.13") for node in "ab"]
    findings += [on("a", "device", "ok", "H100"), on("b", "device", "failed", "none\ntraining   ok")]
    report = Report(passed=False, steadystep="1", platform="", namespace="n", seconds=1, findings=findings, output=[])
    assert list(describe(report)) == [
        "torch      ok       2.13",
        "device     ok       on a: H100",
        "device     failed   on b: none",
        "                    training   ok",
        "",
        "Failed on a and b: device.",
    ]
