"""`steadystep submit`, and submitting again, for someone who has the edit role in one namespace."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cli.submission.folders import submit, write
from steadystep.contract.messages import Exit
from support.apiserver import ROOT, eventually
from support.command_line import steadystep
from support.documents import template
from support.operator_rig import ON_CLAIM, name_of
from support.scripted_agent import progress

MENDED = {"train.py": "print('two')\n"}
PIP = "requirements.txt could not be installed. pip said:\nERROR: No matching distribution found for absent"


def stored(scene):
    return scene.server.request("GET", f"{scene.jobs}/lm")


def uid(scene):
    return stored(scene)["metadata"]["uid"]


def code_in(template):
    return template["metadata"]["annotations"]["steadystep.dev/code"][:12]


def owners(scene):
    maps = scene.server.request("GET", f"{scene.core}/configmaps?labelSelector=steadystep.dev/job=lm")["items"]
    return [owner["uid"] for one in maps for owner in one["metadata"]["ownerReferences"]]


def fail_to_install(scene, pod):
    state = {"terminated": {"exitCode": 1, "message": PIP}}
    unpacker = {
        "name": "steadystep-code",
        "state": state,
        "image": "",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
    }
    scene.set_containers(pod, {}, phase="Failed", initContainerStatuses=[unpacker])


@pytest.fixture
def again(scene, editor, folder):
    scene.add_node("a", gpus=2)
    scene.add_claim()

    def run(*options, code=0, **spec):
        outcome = submit(folder, *options, **{"checkpoint": ON_CLAIM, **spec})
        assert outcome.code == code, outcome.err
        return outcome.err

    return run


@pytest.fixture
def agent(scene, again):
    """Of a job that has made 40 steps."""
    assert f"Submitted lm in the namespace {scene.namespace}.\n" in again()
    (agent,) = scene.train(1)
    agent.say(progress=progress(40), last_checkpoint=30)
    scene.status(step=40, lastCheckpoint=30)
    return agent


def test_a_job_that_trains_takes_edits_and_says_which_wait(scene, again, agent):
    before = stored(scene)["metadata"]
    assert owners(scene) == [before["uid"]]
    assert "lm is Running already, with this code and this spec." in again()
    assert stored(scene)["metadata"]["generation"] == before["generation"]

    said = " ".join(again(replicas=2, stepTimeoutSeconds=9).split())
    assert "Edited lm: spec.replicas from 1 to 2, spec.stepTimeoutSeconds" in said
    assert "Pending spec.stepTimeoutSeconds To apply" in said
    assert "Pending" not in again(replicas=1)
    assert (stored(scene)["spec"]["replicas"], "stepTimeoutSeconds" in stored(scene)["spec"]) == (1, False)
    assert uid(scene) == before["uid"]


def test_a_job_that_trains_takes_other_code_only_in_a_pause(scene, again, agent, folder):
    before = stored(scene)
    assert "lm is under way, and the trainer's command has changed" in again(
        code=2, template=template(image=None, args=["-x"])
    )
    assert "spec.data: data is immutable" in again(code=2, data={"seed": 1})
    assert "--workdir: required" in steadystep("submit", folder / "job.yaml").err
    write(folder, MENDED)
    assert "lm is under way, and the code has changed" in again(code=2)
    assert (stored(scene)["spec"], len(owners(scene))) == (before["spec"], 1)

    scene.scale(0)
    scene.clear_leavers(1)
    scene.status(phase="Suspended")
    said = again()
    assert f"mixes two versions: its steps so far are of the code {code_in(before['spec']['template'])}" in said
    assert "lm stays paused, since the file has no spec.replicas. To go on: kubectl scale tj lm --replicas 1" in said
    scene.scale(1)
    assert (
        code_in(scene.pods(1)[0]) == code_in(stored(scene)["spec"]["template"]) != code_in(before["spec"]["template"])
    )


def test_a_failed_job_is_retried_and_records_the_code_of_its_earlier_steps(scene, again, agent, folder):
    first, code = uid(scene), code_in(scene.pods(1)[0])
    scene.fail(agent)
    said = again()
    assert "Retrying lm, as attempt 2. It goes on from its newest checkpoint" in said
    assert "mixes" not in said
    scene.fail(*scene.train_anew(1))

    write(folder, MENDED)
    said = again()
    assert "as attempt 3" in said
    assert "This run now mixes two versions" in said
    scene.train_anew(1)
    assert code_in(scene.pods(1)[0]) != code
    assert stored(scene)["metadata"]["annotations"] == {"steadystep.dev/earlier-code": f"{code} up to step 30"}
    assert owners(scene) == [first, first]


def test_a_script_that_keeps_crashing_is_mended_before_it_has_failed(scene, again, agent, folder):
    first, (pod,) = uid(scene), scene.pods(1)
    agent.say(exit=Exit(code=1, message="oops"))
    scene.end(pod, 1)
    scene.status(reason="BackOff", replicas=0)
    write(folder, MENDED)
    assert "This run now mixes two versions" in again()
    eventually(lambda: code_in(scene.pods(1)[0]) != code_in(pod), "a pod with the new code")
    assert uid(scene) == first


def test_a_job_that_has_succeeded_is_left_extended_or_followed_by_a_new_run(scene, again, agent, folder):
    first = uid(scene)
    scene.succeed(agent)
    assert "lm has succeeded already, with this code" in again()
    assert "Edited lm: spec.duration." in again(duration={"steps": 200})
    scene.succeed(*scene.train_anew(1))
    assert uid(scene) == first

    write(folder, MENDED)
    said = again(duration={"steps": 200})
    assert "A new run takes the place of lm, which was Succeeded: the code has changed (edited train.py)." in said
    assert f"steadystep fetch lm DIR -n {scene.namespace} --path lm-{first}" in said
    assert f"The earlier run's output stays in lm-{first} on the claim runs." in said
    assert uid(scene) != first


def test_a_file_without_a_size_undoes_neither_a_scale_nor_a_pause(scene, again):
    again(minReplicas=2)
    first = uid(scene)
    scene.scale(3)
    assert "already, with this code and this spec" in again(minReplicas=2)
    assert stored(scene)["spec"]["replicas"] == 3
    assert "spec.replicas from 3 to 4" in again(minReplicas=4)
    scene.scale(0)
    assert "stays paused, since the file has no spec.replicas" in again(minReplicas=4)
    again(suspend=True)
    assert "stays paused, since the file has no spec.suspend" in again()
    assert (stored(scene)["spec"]["replicas"], stored(scene)["spec"]["suspend"], uid(scene)) == (0, True, first)


def test_a_run_that_was_to_be_extended_is_not_replaced_unasked(scene, again, agent, folder):
    first = uid(scene)
    scene.succeed(agent)
    assert "cannot be extended" in again(code=2, duration={"steps": 200}, data={"seed": 1})
    write(folder, {"plot.png": "a"})
    said = again(code=2, duration={"steps": 200})
    assert "the code has changed (added plot.png). To extend it" in said
    assert uid(scene) == first
    again("--restart", duration={"steps": 200})
    assert uid(scene) != first


def test_a_job_with_no_step_to_lose_is_replaced(scene, again, folder):
    again()
    first = uid(scene)
    assert "A new run takes the place of lm" in again(data={"seed": 1})
    assert owners(scene) == [second := uid(scene)] != [first], "the same code has passed to the new job"
    write(folder, MENDED)
    assert "the code has changed" in again(data={"seed": 1})
    assert uid(scene) != second


def test_a_restart_neither_resumes_the_old_run_nor_deletes_it_for_a_job_that_is_refused(scene, again, folder):
    assert "If its output folder one holds a run" in again(checkpoint=ON_CLAIM | {"path": "one"})
    scene.train(1)[0].say(progress=progress(40), last_checkpoint=30)
    scene.status(lastCheckpoint=30)
    first = uid(scene)
    assert "checkpoint.path: ./one/ holds the earlier run" in again(
        "--restart", code=2, checkpoint=ON_CLAIM | {"path": "./one/"}
    )
    document = json.loads((folder / "job.yaml").read_text())
    document["metadata"]["labels"], document["spec"]["checkpoint"] = {"team": "no spaces"}, ON_CLAIM
    refused = steadystep("submit", write(folder, {"job.yaml": json.dumps(document)}) / "job.yaml", "--restart")
    assert (refused.code, "metadata.labels" in refused.err) == (2, True)
    assert uid(scene) == first
    assert "output stays in one on the claim runs" in again("--restart")
    assert uid(scene) != first


def test_a_new_run_is_kept_out_of_the_old_ones_bucket_folder(scene, again, folder):
    again(checkpoint={"uri": "s3://runs/a"})
    scene.succeed(*scene.train(1))
    write(folder, MENDED)
    assert "checkpoint.uri: s3://runs/a holds the earlier run" in again(code=2, checkpoint={"uri": "s3://runs/a"})
    assert "output stays in s3://runs/a." in again(checkpoint={"uri": "s3://runs/b"})


def test_a_job_whose_code_is_refused_is_not_left_behind(scene, again):
    limit = {"hard": {"configmaps": "0"}}
    scene.server.request("POST", f"{scene.core}/resourcequotas", {"metadata": {"name": "q"}, "spec": limit})
    scene.server.request("PATCH", f"{scene.core}/resourcequotas/q/status", {"status": limit | {"used": limit["hard"]}})
    probe = json.dumps(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": scene.namespace}}
    )
    eventually(
        lambda: scene.server.kubectl("create", "--dry-run=server", "-f-", stdin=probe, check=False).returncode,
        "the quota",
    )
    assert "exceeded quota" in again(code=2)
    assert scene.server.request("GET", scene.jobs)["items"] == []


def test_a_claim_of_the_file_is_made_once(scene, editor):
    first, second = (steadystep("submit", ROOT / "examples/cluster.yaml").err for _ in range(2))
    assert "Created the claim runs" in first
    assert "The claim runs exists, and is left as it is" in second
    assert "ownerReferences" not in scene.server.request("GET", f"{scene.core}/persistentvolumeclaims/runs")["metadata"]


def test_the_view_role_is_not_enough(scene, viewer, folder):
    outcome = submit(folder)
    assert (outcome.code, "forbidden" in outcome.err) == (2, True)


def test_a_failed_install_fails_a_new_job_at_once_and_follow_says_why(scene, again):
    with ThreadPoolExecutor() as pool:
        failing = pool.submit(lambda: fail_to_install(scene, *scene.pods(1)))
        said = again("--follow", code=1)
        failing.result()
    assert "lm has failed. CannotRun: init container steadystep-code" in said
    assert PIP in said
    assert scene.status()["failures"] == 1


def test_follow_says_why_a_job_waits_and_when_it_is_deleted(scene, editor, folder):
    assert submit(folder).code == 0
    command = [Path(sys.executable).with_name("steadystep"), "submit", "job.yaml", "--workdir=.", "--follow"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("lm is held back. InsufficientCapacity: ") for line in process.stderr)
        scene.delete("lm")
        assert "there is no TrainingJob lm" in process.stderr.read()
    assert process.returncode == 2


def test_a_joiner_that_cannot_install_costs_a_job_that_trains_nothing(scene, agent):
    scene.scale(2)
    fail_to_install(scene, scene.pods(2)[-1])
    status = scene.status(reason="JoinerTurnedAway", phase="Running")
    assert (status["failures"], PIP in status["message"]) == (0, True)


def test_a_failed_install_is_tried_again_for_a_job_that_has_steps(scene, agent):
    (pod,) = scene.pods(1)
    scene.agents.pop(name_of(pod)).close()
    scene.vanish(pod)
    fail_to_install(scene, scene.replacement(pod))
    assert PIP in scene.status(reason="BackOff", failures=1)["message"]
