"""What `submit --dry-run` prints, and what it refuses before it asks any cluster."""

import json
import random

import pytest

from cli.submission.folders import manifests, submit, volume_of, write
from steadystep_operator.api.parsing import parse_manifests
from support.apiserver import ROOT
from support.command_line import steadystep
from support.documents import job_document, template
from support.operator_rig import TRAINER_IMAGE

RESTRICTED = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}


@pytest.mark.parametrize(("strategy", "image"), [("InPlace", None), ("Relaunch", TRAINER_IMAGE), ("Recreate", None)])
def test_kubectl_applies_them_and_the_pod_meets_restricted(scene, folder, strategy, image):
    scene.server.request("PATCH", scene.core, RESTRICTED)
    scene.add_node("a", gpus=1)
    write(folder, {"noise": random.Random(0).randbytes(500_000), "requirements.txt": "tqdm==4.66.0"})
    words, index = ["3e-4", "y", "0o7", "1:30", "null", "a\n b "], {"name": "PIP_INDEX_URL", "value": "mirror"}
    own = template(image=image, args=words, env=[index], resources={"limits": {"memory": "1Gi"}})
    outcome = submit(folder, "--dry-run", f"--namespace={scene.namespace}", template=own, resizeStrategy=strategy)
    scene.server.kubectl("apply", "-f-", stdin=outcome.out)

    stored = scene.server.request("GET", f"{scene.core}/configmaps?labelSelector=steadystep.dev/job=lm")["items"]
    assert [one["immutable"] for one in stored] == [True] * 3
    assert volume_of(stored) == volume_of(manifests(outcome))
    (pod,) = (one["spec"] for one in scene.pods(1))
    (unpacker,), (trainer,) = pod["initContainers"], pod["containers"]
    assert [*trainer["command"], *trainer.get("args", ())][-len(words) :] == words
    assert (unpacker["image"], unpacker["env"]) == (trainer["image"], [index])
    assert unpacker["resources"]["limits"] == {"memory": "1Gi"}
    assert pod.get("automountServiceAccountToken") is (None if image else False)


@pytest.mark.unit
def test_without_a_folder_the_objects_are_printed_as_they_were_given(no_other_cluster):
    example = ROOT / "examples/cluster.yaml"
    assert manifests(steadystep("submit", example, "--dry-run")) == parse_manifests(example.read_bytes())


@pytest.mark.unit
def test_the_bundled_trainer_starts_in_the_folder_too(folder):
    *_, job = manifests(submit(folder, "--dry-run", template=None))
    (trainer,) = job["spec"]["template"]["spec"]["containers"]
    assert (trainer["workingDir"], trainer.keys()) == ("/steadystep/job/code", {"name", "volumeMounts", "workingDir"})


@pytest.mark.unit
def test_requirements_that_could_differ_next_week_are_named(folder):
    lines = ["# a", "torch", "tqdm>=4  # b==1", "einops==0.8.0", "a==1.*", "b ; python_version=='3.11'", "-r more.txt"]
    outcome = submit(write(folder, {"requirements.txt": "\r\n".join([*lines, "./wheels/c.whl"])}), "--dry-run")
    assert "warning: requirements.txt does not pin tqdm, a, b with ==" in outcome.err
    write(folder, {".gitignore": "*.txt"})
    assert "requirements.txt is left out (in .gitignore), so nothing is installed" in submit(folder, "--dry-run").err


@pytest.mark.unit
def test_a_script_of_the_image_gets_a_warning(folder):
    outcome = submit(folder, "--dry-run", template=template(command=["python", "/app/train.py"]))
    assert (outcome.code, "runs /app/train.py of the image" in outcome.err) == (0, True)


def job(**spec):
    return job_document(template=template(**spec))


MISTAKES = [
    ([job(command=["python", "-u", "tarin.py"])], [], "command: tarin.py is not in the folder of --workdir"),
    ([job(command=["python", "./old/train.py"])], [], "command: old/train.py is left out (in .gitignore)"),
    ([job(command=["torchrun", "train.py"])], [], "torchrun is a launcher"),
    ([job(workingDir="/app")], [], "containers[trainer].workingDir: remove it"),
    ([job(volumeMounts="data")], [], "volumeMounts should be a list"),
    ([job() | {"metadata": {"generateName": "lm-"}}], [], "metadata.generateName: give a name"),
    ([job() | {"metadata": {"name": "lm", "labels": []}}], [], "metadata.labels: should be a mapping"),
    ([job() | {"metadata": {"name": "lm", "namespace": "a"}}], ["-n", "b"], "--namespace: is b, and the job's"),
    ([job(), {"kind": "Secret"}], [], "holds a Secret; submit makes only the job and claims"),
    ([job(), {"kind": "PersistentVolumeClaim"}], [], "metadata.name of a PersistentVolumeClaim"),
    ([job()], ["--follow"], "--dry-run: goes with neither"),
    ([job()], ["--workdir=absent"], "--workdir: there is no folder absent"),
]


@pytest.mark.unit
@pytest.mark.parametrize(("objects", "options", "words"), MISTAKES, ids=[words for *_, words in MISTAKES])
def test_a_mistake_is_named(folder, objects, options, words):
    write(folder, {"job.json": "\n".join(map(json.dumps, objects)), ".gitignore": "old", "old/train.py": ""})
    outcome = steadystep("submit", folder / "job.json", "--workdir", folder, "--dry-run", *options)
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err


@pytest.mark.unit
def test_code_is_not_added_twice(folder):
    write(folder, {"again.json": json.dumps(manifests(submit(folder, "--dry-run"))[-1])})
    assert "has its code already" in steadystep("submit", folder / "again.json", "--workdir", folder).err


@pytest.mark.unit
@pytest.mark.parametrize("size", [{"minReplicas": 2}, {"minReplicas": 2, "replicas": 2}])
def test_replicas_is_written_only_if_the_file_has_it(folder, size):
    *_, job = manifests(submit(folder, "--dry-run", **size))
    assert job["spec"].get("replicas") == size.get("replicas")


@pytest.mark.unit
@pytest.mark.parametrize(("script", "is_warned"), [("train.py", True), ("of_the_image.py", False)])
def test_a_forgotten_workdir_is_pointed_out(folder, script, is_warned):
    write(folder, {"job.yaml": json.dumps(job_document(template=template(command=["python", script])))})
    outcome = steadystep("submit", folder / "job.yaml", "--dry-run")
    assert (outcome.code, f"add --workdir {folder}" in outcome.err) == (0, is_warned)


@pytest.mark.unit
def test_the_jobs_labels_and_annotations_are_kept(folder):
    own = {"name": "lm", "labels": {"kueue.x-k8s.io/queue-name": "a"}, "annotations": {"note": "b"}}
    write(folder, {"job.yaml": json.dumps(job_document() | {"metadata": own})})
    (job,) = manifests(steadystep("submit", folder / "job.yaml", "--dry-run"))
    assert job["metadata"] == own
