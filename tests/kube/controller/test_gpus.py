"""Pods that are given GPUs, on a running operator."""

import contextlib
import re

import yaml

from released.pod_process import PodProcess
from released.releases import TODAY
from steadystep.contract import env
from support.apiserver import ROOT
from support.command_line import steadystep
from support.documents import template
from support.operator_rig import variables_of


def test_a_real_worker_that_finds_no_gpu_fails_its_job(scene, python, tmp_path):
    scene.add_node("a", gpus=1)
    scene.apply(
        backoffLimit=0,
        template=template(command=[*python, "-m", "steadystep.workloads.doctor", "--seconds=99", "train"]),
    )
    with contextlib.closing(PodProcess(scene, scene.pods(1)[0], TODAY, tmp_path)):
        status = scene.status(phase="Failed", reason="NoGPU", step=0)
    assert status["message"].startswith("This pod was given GPUs, and torch finds none.")
    assert scene.event("NoGPU")["type"] == "Warning"


def test_the_manuals_templates_become_pods_with_what_they_ask_for(scene, tmp_path):
    texts = re.findall(r"^```yaml\n(.*?)^```", (ROOT / "docs/gpus.md").read_text(), re.MULTILINE | re.DOTALL)
    jobs = {job["metadata"]["name"]: job for job in map(yaml.safe_load, texts)}
    assert list(jobs) == ["runtime", "nvlink", "infiniband", "roce", "efa"]
    scene.server.kubectl(
        "apply",
        "-f-",
        stdin=yaml.dump(
            {
                "apiVersion": "node.k8s.io/v1",
                "kind": "RuntimeClass",
                "metadata": {"name": "nvidia"},
                "handler": "nvidia",
            }
        ),
    )
    labels = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "topology.kubernetes.io/zone": "a"}
    room = {
        "cpu": "999",
        "memory": "9Ti",
        "hugepages-2Mi": "1Ti",
        "rdma/rdma_shared_device_a": "9",
        "vpc.amazonaws.com/efa": "64",
    }
    scene.add_node("a", gpus=99, labels=labels)
    scene.server.request("PATCH", "/api/v1/nodes/a/status", {"status": {"capacity": room, "allocatable": room}})

    for text, (name, job) in zip(texts, jobs.items(), strict=True):
        (tmp_path / "job.yaml").write_text(text)
        assert steadystep("plan", tmp_path / "job.yaml").code == 0
        scene.server.kubectl("create", "-n", scene.namespace, "--validate=strict", "-f", tmp_path / "job.yaml")
        pod, _ = scene.pods(2, name)
        assert scene.node_of(pod) == "a"
        (written,), (made,) = job["spec"]["template"]["spec"].get("containers", [{}]), pod["spec"]["containers"]
        assert written.get("resources", {}).get("limits", {}).keys() < made["resources"]["limits"].keys()
        assert all(variable in made["env"] for variable in written.get("env", ()))


def test_only_the_flag_allows_the_cpu(bare_scene, start_operator):
    start_operator("--allow-cpu-fallback")
    bare_scene.add_node("a", gpus=1)
    bare_scene.apply()
    assert env.NEEDS_GPU not in variables_of(bare_scene.pods(1)[0])
