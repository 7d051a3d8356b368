"""`fetch`, and `logs` of pods that are gone, as far as they go without a kubelet."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from steadystep.contract.messages import Exit
from steadystep.contract.output import LOG_HEADER, LogName
from steadystep_operator.cli.cluster.client import Cluster, ClusterError
from steadystep_operator.cli.runs.source import missing_credentials
from steadystep_operator.kube.manifests.pod_template import OUTPUT_MOUNT
from support.apiserver import eventually
from support.command_line import steadystep
from support.documents import template
from support.forked import ForkedCommand
from support.jobs import STEADYSTEP, finish, run_command, start
from support.operator_rig import ON_CLAIM, name_of
from support.training import script

pytestmark = pytest.mark.usefixtures("no_other_cluster")

BITWISE = {"duration": {"steps": 9}, "reproducibility": "Bitwise"}


def refusal(*arguments):
    outcome = steadystep(*arguments)
    assert (outcome.code, outcome.out) == (2, ""), outcome
    return outcome.err


def crash(scene, **ending):
    """Ends the job's one pod, and waits until it is gone."""
    (pod,) = scene.pods(1)
    scene.start(pod).say(exit=Exit(code=3, **ending))
    scene.clear_leavers(1)
    scene.replacement(pod)
    return name_of(pod)


def readers(scene):
    return scene.server.request("GET", f"/apis/batch/v1/namespaces/{scene.namespace}/jobs")["items"]


def test_a_run_in_a_bucket_is_fetched_with_no_cluster_and_serves_every_command(lab, python, s3, tmp_path):
    uri, job = s3.new_uri(), lab.job(script(), 8, 4, **BITWISE)
    paused, finished = tmp_path / "paused", tmp_path / "finished"

    def run(output, resize=None, expect=0):
        return finish(start([*python, *run_command(job, output, resize)]), output, expect).text

    run(uri, "5:0")
    assert "no model.pt. Its newest checkpoint is of step 5" in steadystep("fetch", uri, paused).out
    assert torch.load(paused / "checkpoints/step-00000005/state.pt")["parts"]["model"]
    run(uri)
    run(paused)
    fetched = steadystep("fetch", uri, finished)
    assert (fetched.code, fetched.err) == (0, "")
    assert fetched.out.endswith(f"The model is {finished / 'model.pt'}\n")

    assert "match in all 9 steps" in steadystep("compare", paused, finished).out
    assert steadystep("plot", finished, "-o", tmp_path / "plot.png").code == 0
    assert "after step 9" in steadystep("export", finished, "-o", tmp_path / "weights").out
    torch.testing.assert_close(load_file(tmp_path / "weights"), dict(torch.load(finished / "model.pt")))
    assert "which is not from this run" in refusal("fetch", uri, paused)
    assert "fetch it again with --checkpoints" in run(finished, expect=2)
    assert steadystep("fetch", uri, finished, "--checkpoints").code == 0
    assert "Succeeded after 9 steps" in run(finished)


def test_a_terminal_gets_a_bar(s3, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/[red]large").write_bytes(bytes(2**20))
    s3.upload(tmp_path / "run", uri := s3.new_uri())
    screen, terminal = pty.openpty()
    command = [STEADYSTEP, "fetch", uri, tmp_path / "copy", "--all"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:  # EIO once it has ended
            while chunk := reader.read(4096):
                shown += chunk
    assert all(words in shown.decode() for words in ("[red]large", "━", "1.0/1.0 MB"))


def test_a_bucket_that_cannot_be_read_is_explained(s3, tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    assert "holds no run yet" in refusal("fetch", s3.new_uri(), copy)
    assert "JOB: 'ftp://a/b' should be" in refusal("fetch", "ftp://a/b", copy)
    assert "DIR: s3://runs/b should be a folder of this machine" in refusal("fetch", s3.new_uri(), "s3://runs/b")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "refuses these credentials" in refusal("fetch", s3.new_uri(), copy)
    assert "refuses these credentials" in refusal("logs", s3.new_uri())
    assert not copy.exists()


@pytest.mark.unit
def test_missing_credentials_are_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"AWS_REGION": "eu-west-1"})
    assert "this shell has none, such as AWS_ACCESS_KEY_ID" in missing_credentials("s3://runs/a")
    assert missing_credentials("lm on the claim ml/runs") is None
    os.environ["AWS_WEB_IDENTITY_TOKEN_FILE"] = "token"
    assert missing_credentials("s3://runs/a") is None


def test_a_viewer_with_keys_reads_a_jobs_bucket(scene, viewer, s3, tmp_path):
    scene.add_node("a", gpus=1)
    scene.apply(checkpoint={"uri": (uri := s3.new_uri())})
    pod = crash(scene, output="last\n")
    (logs := tmp_path / "run/logs").mkdir(parents=True)
    for replica in (pod, "of-another-job"):
        text = b"2020-01-01T00:00:00Z first\n2020-01-01T00:00:01Z last\n"
        (logs / str(LogName("20200101T000000.000000Z", replica, 0, 1))).write_bytes(LOG_HEADER + text)
    s3.upload(logs.parent, uri)

    shown = steadystep("logs", "lm")
    assert (shown.code, shown.out, shown.err) == (0, f"[{pod}] first\n[{pod}] last\n", "")
    shutil.rmtree(logs)
    assert steadystep("fetch", "lm", logs.parent, "--all").code == 0
    assert len(list(logs.iterdir())) == 2


def test_without_storage_status_keeps_the_last_lines_through_a_retry(scene, viewer, tmp_path):
    scene.add_node("a", gpus=1)
    scene.apply()
    old = crash(scene, message="The script exited with code 3.\nfrom an agent of 0.1.0")
    new = crash(scene, output="out\n\x1b[2Jerr\n")
    scene.fail(scene.start(scene.pods(1)[0]))
    scene.edit(attempt=2)
    scene.clear_leavers(1)

    logs = steadystep("logs", "lm")
    assert (logs.code, logs.out) == (0, f"[{old}] from an agent of 0.1.0\n[{new}] out\n[{new}] \\x1b[2Jerr\n")
    assert "without spec.checkpoint.claimName or uri, no more is kept" in logs.err
    assert "neither spec.checkpoint.claimName nor uri" in refusal("fetch", "lm", tmp_path / "copy")


def test_under_recreate_the_last_lines_are_the_kubelets(scene, viewer):
    scene.add_node("a", gpus=1)
    scene.apply(resizeStrategy="Recreate", template=template())
    (pod,) = scene.pods(1)
    scene.end(pod, 3, reason="Error", message="one line\n")
    scene.replacement(pod)
    logs = steadystep("logs", "lm")
    assert (logs.code, logs.out, "under Recreate" in logs.err) == (0, f"[{name_of(pod)}] one line\n", True)


def test_a_viewer_is_told_what_a_claim_takes(scene, viewer, tmp_path):
    scene.add_node("a", gpus=1)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM)
    pod = crash(scene, output="one line\n")

    logs = steadystep("logs", "lm")
    assert (logs.code, logs.out) == (0, f"[{pod}] one line\n")
    assert "reading the claim runs needs the built-in edit role" in logs.err
    scene.train(1)
    assert "needs the built-in edit role" in refusal("fetch", "lm", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=str)
def test_the_reader_is_restricted_goes_to_the_claims_node_and_is_removed(scene, editor, tmp_path, number):
    size = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    scene.server.request("POST", f"{scene.core}/persistentvolumeclaims", {"metadata": {"name": "runs"}, "spec": size})
    volumes = [{"name": "runs", "persistentVolumeClaim": {"claimName": "runs"}}]
    holder = {"nodeName": "far", "containers": [{"name": "notebook", "image": "any"}], "volumes": volumes}
    scene.server.request("POST", f"{scene.core}/pods", {"metadata": {"name": "holder"}, "spec": holder})
    own = {"containers": [{"name": "trainer", "image": "mine", "command": ["python"]}]}
    own |= {"securityContext": {"fsGroup": 7}, "imagePullSecrets": [{"name": "registry"}]}
    scene.apply(checkpoint=ON_CLAIM, template={"spec": own})
    scene.status(phase="Pending")
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    scene.server.request("PATCH", scene.core, restricted)

    command = ForkedCommand(["fetch", "lm", str(tmp_path / "copy")], tmp_path / "shown", os.environ)
    try:
        (reader,) = eventually(lambda: readers(scene), (tmp_path / "shown").read_text)
        command.send_signal(number)
        assert command.wait() == 128 + number
    finally:
        command.kill()

    assert (readers(scene), (tmp_path / "copy").exists()) == ([], False)
    assert (reader["spec"]["activeDeadlineSeconds"], reader["spec"]["ttlSecondsAfterFinished"]) == (60, 0)
    pod = reader["spec"]["template"]["spec"]
    assert '"values": ["far"]' in json.dumps(pod["affinity"])
    assert (pod["containers"][0]["image"], pod["imagePullSecrets"]) == ("mine", own["imagePullSecrets"])
    context = pod["securityContext"]
    assert (context["runAsNonRoot"], context["supplementalGroups"], "fsGroup" in context) == (True, [7], False)


def test_a_reader_that_cannot_start_is_explained(scene, editor, tmp_path, monkeypatch):
    monkeypatch.setattr("steadystep_operator.cli.cluster.reader._PATIENCE_SECONDS", 0)
    scene.apply(checkpoint=ON_CLAIM)
    scene.status(reason="ClaimNotFound")
    assert "there is no claim runs" in refusal("fetch", "lm", tmp_path / "copy")
    scene.add_claim()
    assert "does not start: no pod was made" in refusal("fetch", "lm", tmp_path / "copy")
    assert readers(scene) == []


def test_a_plot_names_a_run_in_a_bucket_by_its_uri_beside_a_local_one(s3, tmp_path):
    (tmp_path / "near").mkdir()
    line = {"step": 1, "epoch": 1, "lr": 1, "loss": 1, "samples": 1, "dataDigest": "a", "worldSize": 1, "time": 0}
    (tmp_path / "near/steps.jsonl").write_text(json.dumps(line) + "\n")
    s3.upload(tmp_path / "near", uri := s3.new_uri())
    assert steadystep("plot", uri, tmp_path / "near", "-o", tmp_path / "both.svg").code == 0
    picture = (tmp_path / "both.svg").read_text()
    assert (uri in picture, "near" in picture, "/near" in picture) == (True, True, False)


def test_another_folder_of_the_claim_is_read_on_request(scene, editor, tmp_path, monkeypatch):
    def execute(_cluster, _pod, _container, command):
        raise ClusterError(f"would serve {command[-1]}", 400)

    monkeypatch.setattr(Cluster, "execute", execute)
    scene.add_node("a", gpus=1)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM)
    scene.train(1)
    assert f"would serve {OUTPUT_MOUNT}/lm-old" in refusal("fetch", "lm", tmp_path / "copy", "--path=lm-old")
    for job, path in (("lm", "../a"), ("lm", "/a"), ("lm", ".")):
        assert "--path: takes a job's name" in refusal("fetch", job, tmp_path / "copy", f"--path={path}")


def test_logs_do_not_say_that_a_pod_printed_nothing_whose_last_lines_they_show(scene, editor, s3):
    scene.add_node("a", gpus=1)
    scene.apply(checkpoint={"uri": s3.new_uri()})
    pod = crash(scene, output="pip said no\n")
    outcome = steadystep("logs", "lm")
    assert f"[{pod}] pip said no\n" in outcome.out
    assert ("from the job's status" in outcome.err, "printed nothing" in outcome.err) == (True, False)
