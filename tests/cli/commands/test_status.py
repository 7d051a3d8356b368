"""`steadystep status`, and what `logs` does short of a kubelet, for someone who may only view one namespace."""

import contextlib
import json
import os
import re
import socket
import time

import pytest

from steadystep.contract.messages import Exit
from steadystep_operator.api.model import timestamp
from support.apiserver import eventually
from support.command_line import steadystep
from support.documents import template
from support.forked import ForkedCommand
from support.operator_rig import ON_CLAIM, name_of
from support.ports import free_port
from support.scripted_agent import progress

pytestmark = pytest.mark.usefixtures("no_other_cluster")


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


FOLLOWING = [("status", "lm", "--watch", "--exit-status"), ("logs", "lm", "--follow", "--exit-status")]


@contextlib.contextmanager
def following(folder):
    """Yields both commands, once each has found the job."""
    with contextlib.ExitStack() as stack:
        commands = [ForkedCommand(words, folder / words[0], os.environ) for words in FOLLOWING]
        for command in commands:
            stack.callback(command.kill)
        eventually(lambda: all((folder / words[0]).read_text() for words in FOLLOWING), "both to have begun")
        yield commands


def test_on_request_the_exit_status_is_the_jobs_result(scene, viewer, tmp_path):
    scene.add_claim()
    scene.apply(backoffLimit=0, checkpoint=ON_CLAIM)
    with following(tmp_path) as commands:
        scene.add_node("a", gpus=1)
        scene.fail(*scene.train(1))
        assert [command.wait() for command in commands] == [1, 1]
    assert [steadystep(*words).code for words in FOLLOWING] == [1, 1]
    scene.edit(attempt=2)
    scene.status(phase="Pending")
    scene.succeed(*scene.train_anew(1))
    assert [steadystep(*words).code for words in FOLLOWING] == [0, 0]
    assert "needs a JOB and --watch" in refusal("status", "--watch", "--exit-status")
    assert "needs --follow" in refusal("logs", "lm", "--exit-status")


def test_a_job_that_is_deleted_has_not_succeeded(scene, viewer, tmp_path):
    scene.apply()
    with following(tmp_path) as commands:
        scene.delete("lm")
        assert [command.wait() for command in commands] == [2, 2]


def test_a_viewer_is_told_when_the_operator_is_away(scene, viewer):
    scene.add_node("a", gpus=1)
    scene.apply()
    scene.train(1)
    assert "Stale" not in squeezed(steadystep("status", "lm"))
    scene.operator.kill()
    an_hour_ago = {"status": {"heartbeatTime": timestamp(time.time() - 3600)}}
    scene.server.request("PATCH", f"{scene.jobs}/lm/status", an_hour_ago)
    scene.edit(backoffLimit=1)
    text = squeezed(steadystep("status", "lm"))
    assert re.search(
        r"Stale the operator is away, so the phase and the figures below are 1h\dm old Phase Running", text
    )
    assert "Pending the operator has not seen the last edit yet" in text
    assert squeezed(steadystep("status")).endswith("OperatorAway")
    scene.operator.start()
    scene.status()
    assert not re.search("Stale|Pending|OperatorAway", squeezed(steadystep("status", "lm")))


def test_a_pending_edit_is_shown_with_the_way_to_apply_it(scene, viewer):
    scene.add_node("a", gpus=1)
    scene.add_claim()
    scene.apply(backoffLimit=0, checkpoint=ON_CLAIM)
    (agent,) = scene.train(1)
    scene.edit(template=template(), checkpoint={"keep": 9})
    scene.status()
    pending, job = "Pending spec.template, spec.checkpoint.keep To apply Run", f"lm -n {scene.namespace}"
    assert f"{pending} `kubectl scale tj {job} --replicas 0`" in squeezed(steadystep("status", "lm"))
    scene.fail(agent)
    assert f"{pending} `steadystep retry {job}`" in squeezed(steadystep("status", "lm"))


@pytest.mark.parametrize("command", ["status", "logs", "retry"])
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
