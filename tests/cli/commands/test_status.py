"""`steadystep status`, and what `logs` does short of a kubelet, for someone who may only view one namespace."""

import contextlib
import json
import os
import re
import socket

import pytest

from steadystep.contract.messages import Exit
from support.apiserver import eventually, free_port
from support.command_line import steadystep
from support.documents import template
from support.forked import ForkedCommand
from support.operator_rig import ON_CLAIM, name_of
from support.scripted_agent import progress

RBAC = "/apis/rbac.authorization.k8s.io/v1"


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def viewer(scene, tmp_path):
    """No controller runs that would fill the view role, so the roles that make it up are bound one by one."""
    server, parts = scene.server, "labelSelector=rbac.authorization.k8s.io/aggregate-to-view=true"
    for role in map(name_of, server.request("GET", f"{RBAC}/clusterroles?{parts}")["items"]):
        binding = {
            "metadata": {"name": role},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": "default"}],
        }
        server.request("POST", f"{RBAC}/namespaces/{scene.namespace}/rolebindings", binding)
    token = server.request("POST", f"{scene.core}/serviceaccounts/default/token", {})["status"]["token"]
    config = json.loads(server.kubeconfig(scene.namespace, token).read_text())
    (context,) = config["contexts"]
    config["contexts"].append({"name": "elsewhere", "context": dict(context["context"])})
    context["context"]["namespace"] = scene.namespace
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    eventually(lambda: "There are no TrainingJobs" in steadystep("status").out, "the rights to take effect")
    return config


def squeezed(outcome):
    assert (outcome.code, outcome.err) == (0, "")
    return " ".join(outcome.out.split())


def refusal(*arguments):
    outcome = steadystep(*arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome
    return outcome.err


def test_a_job_that_trains_and_one_that_is_stuck(scene, viewer):
    scene.add_node("a", gpus=2)
    scene.add_claim()
    scene.apply(checkpoint={**ON_CLAIM, "path": "lm-1"})
    (agent,) = scene.train(1)
    agent.say(progress=progress(40), last_checkpoint=30)
    scene.scale(2)
    scene.train(2)
    scene.status(step=40, lastCheckpoint=30, resizeCounts={"scale": 1})
    scene.apply("stuck", checkpoint={"claimName": "missing"})
    scene.status("stuck", reason="ClaimNotFound")

    table = squeezed(steadystep("status"))
    assert re.search(r"lm Running 2/2 40/100 \(40%\) 2.5 \S+ \S+ stuck Pending 0/1 0/100 .* ClaimNotFound$", table)
    training = squeezed(steadystep("status", "tj/lm"))
    for words in (
        "Phase Running, with 2 of 2 replicas",
        "step 40/100 (40%)",
        "100 samples in a step, on 2 workers; accumulation 4, micro-batches of up to 13",
        "Checkpoint step 30; output in lm-1 on the claim runs",
        "ago 40 1 -> 2 scale 0.25 s",
        *(f"{name_of(pod)} a training" for pod in scene.pods(2)),
    ):
        assert words in training
    assert "What to do" not in training
    stuck = squeezed(steadystep("status", "stuck", "--context=elsewhere", "-n", scene.namespace))
    assert "there is no claim missing in this namespace What to do Create the claim" in stuck
    logs = steadystep("logs", "stuck")
    assert (logs.code, logs.out) == (0, "")
    assert "has no pods" in logs.err


def test_watching_goes_on_to_the_end_and_keeps_a_scripts_words_harmless(scene, viewer, tmp_path):
    scene.add_node("a", gpus=1)
    scene.apply(backoffLimit=0, template=template())
    (agent,) = scene.train(1)
    shown = tmp_path / "shown"
    with contextlib.ExitStack() as stack:
        watch = ForkedCommand(["status", "lm", "--watch"], shown, os.environ)
        stack.callback(watch.kill)
        eventually(lambda: "Running" in shown.read_text(), shown.read_text)
        agent.say(exit=Exit(code=1, message="\x1b[2J[red]oops\nPhase        Succeeded"))
        assert watch.wait(60) == 0
    text = shown.read_text()
    assert re.findall(r"^Phase +(\w+)", text, re.MULTILINE)[-1] == "Failed"
    assert "\\x1b[2J[red]oops\n" in text
    assert "\x1b" not in text
    assert f"`steadystep logs lm -n {scene.namespace}`" in " ".join(text.split())
    assert "Warning      NoClaim" in text


@pytest.mark.parametrize("command", ["status", "logs"])
def test_what_stands_in_the_way_is_said_in_one_line(scene, viewer, tmp_path, command):
    assert f"no TrainingJob lm in the namespace {scene.namespace}" in refusal(command, "lm")
    assert "forbidden" in refusal(command, "lm", "--context=elsewhere")
    assert "nowhere" in refusal(command, "lm", "--context=nowhere")
    assert "JOB" in refusal(command, "../secrets")
    assert "--namespace" in refusal(command, "lm", "-n", "a/b")
    assert "--kubeconfig" in refusal(command, "lm", "--kubeconfig", tmp_path / "missing")
    assert "credentials" in refusal(command, "lm", "--kubeconfig", scene.server.kubeconfig("stranger", "wrong"))
    closed = scene.server.kubeconfig(proxy_port=free_port())
    assert "no answer from the API server" in refusal(command, "lm", "--kubeconfig", closed)
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": str(tmp_path / "login")}
    (tmp_path / "kubeconfig").write_text(
        json.dumps(viewer | {"users": [{**viewer["users"][0], "user": {"exec": plugin}}]})
    )
    assert "credentials cannot be had" in refusal(command, "lm")
    for text in ("", "[1]", "{", "a: 1"):
        (tmp_path / "kubeconfig").write_text(text)
        assert "KUBECONFIG" in refusal(command, "lm")
    (tmp_path / "kubeconfig").unlink()
    assert "KUBECONFIG" in refusal(command, "lm")


def test_a_server_that_says_nothing_is_given_up(control_plane, monkeypatch):
    monkeypatch.setattr("steadystep_operator.cli.cluster.client._ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        kubeconfig = control_plane.kubeconfig(proxy_port=silent.getsockname()[1])
        assert "timed out" in refusal("status", "--kubeconfig", kubeconfig)
