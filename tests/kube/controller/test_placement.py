"""Where a running operator puts pods, and what status says when it cannot."""

import pytest

from support.apiserver import eventually
from support.documents import template
from support.operator_rig import TRAINER_IMAGE, condition, name_of


def test_of_two_jobs_that_do_not_both_fit_one_holds_nothing(scene):
    scene.add_node("a", gpus=4)
    scene.apply("first", replicas=3, minReplicas=3)
    scene.apply("second", replicas=3, minReplicas=3)
    pods = scene.pods(3, "first")
    status = scene.status("second", phase="Pending", reason="InsufficientCapacity")
    assert "needs at least 3 replicas, and there is room for 1" in status["message"]
    assert condition(status, "Allocated") == ("False", "InsufficientCapacity")
    assert scene.pods(0, "second") == []

    scene.delete("first")
    for pod in pods:
        scene.vanish(pod)
    scene.train(3, "second")


def test_other_peoples_pods_hold_their_gpus_until_they_are_gone(scene):
    scene.add_node("a", gpus=3)
    foreign = scene.add_stranger("notebook", "a", gpus=2)
    scene.server.request("DELETE", f"{scene.core}/pods/notebook")
    scene.apply(replicas=3)
    scene.train(1)
    assert "wants 3 replicas, has 1" in scene.status()["message"]
    scene.vanish(foreign)
    scene.train(3)


def test_the_scheduler_agrees_with_the_choice_of_nodes(scene):
    scene.add_node("cordoned", 8, {"pool": "spot"}, unschedulable=True)
    scene.add_node("reserved", 8, {"pool": "spot"}, taints=[{"key": "team", "effect": "NoSchedule"}])
    scene.add_node("other-pool", 8, {"pool": "fixed"})
    scene.add_node("spot", 4, {"pool": "spot"}, taints=[{"key": "spot", "effect": "NoSchedule"}])
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]} for pool in ("spare", "spot")]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    pod = {"affinity": affinity, "tolerations": [{"key": "spot", "operator": "Exists"}]}
    scene.apply(replicas=3, gpusPerReplica=2, template=template(pod))
    assert [scene.node_of(pod) for pod in scene.pods(2)] == ["spot", "spot"]
    message = scene.status(reason="InsufficientCapacity")["message"]
    for words in ("1 node cordoned", "untolerated taint team", "node affinity", "too little free nvidia.com/gpu"):
        assert words in message


def test_a_field_that_is_left_empty_in_the_template_counts_as_unset(scene):
    scene.add_node("spot", 1, taints=[{"key": "spot", "effect": "NoSchedule"}])
    pod = {"tolerations": [{"key": "spot", "value": None, "effect": None}]}
    scene.apply(template=template(pod, resources={"requests": {"cpu": None}, "limits": None}))
    scene.train(1)


def test_a_pod_that_the_kubelet_rejects_goes_elsewhere_at_no_cost(scene):
    scene.add_node("a", gpus=1)
    scene.add_node("b", gpus=1)
    scene.apply(backoffLimit=0)
    (rejected,) = scene.pods(1)
    first = scene.node_of(rejected)
    scene.set_containers(rejected, {}, phase="Failed", reason="UnexpectedAdmissionError")
    assert {first, scene.node_of(scene.replacement(rejected))} == {"a", "b"}
    scene.train(1)
    assert scene.status()["failures"] == 0


def test_the_bundled_trainer_passes_the_restricted_level_and_a_refused_pod_is_reported(scene):
    scene.add_node("a", gpus=2)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    scene.server.request("PATCH", scene.core, {"metadata": {"labels": labels}})
    scene.apply("bundled")
    assert scene.pods(1, "bundled")[0]["spec"]["containers"][0]["image"] == TRAINER_IMAGE
    scene.apply(template=template())
    assert "violates PodSecurity" in scene.status(phase="Pending", reason="PodRefused")["message"]


@pytest.mark.parametrize(
    ("wrong", "reason", "words"),
    [
        (template(command=["torchrun", "train.py"]), "InvalidCommand", "torchrun is a launcher"),
        (template(command=[]), "InvalidCommand", "command: required"),
        (template({"tolerations": "all"}), "InvalidTemplate", "spec.template.spec"),
        (template({"nodeSelector": {"pool": ["a", "b"]}}), "InvalidTemplate", "spec.template.spec"),
        (template({"nodeSelecter": {"a": "b"}}), "PodRefused", "nodeSelecter"),
    ],
)
def test_a_wrong_template_is_named_and_can_be_mended(scene, wrong, reason, words):
    scene.add_node("a", gpus=1)
    scene.apply(template=wrong)
    assert words in scene.status(phase="Pending", reason=reason)["message"]
    assert scene.event(reason)["type"] == "Warning"
    scene.edit(template=None)
    scene.train(1)


def test_an_image_that_cannot_be_pulled_is_reported_and_can_be_mended(scene):
    scene.add_node("a", gpus=2)
    scene.apply(template=template(image="lm:typo"))
    (stuck,) = scene.pods(1)
    scene.node_of(stuck)
    scene.set_containers(stuck, {"trainer": {"waiting": {"reason": "ImagePullBackOff", "message": "lm:typo"}}})
    assert name_of(stuck) in scene.status(phase="Pending", reason="ImagePullBackOff")["message"]
    scene.edit(template=template(image="lm:1"))
    scene.status(reason=None)
    eventually(lambda: scene.pods(1)[0]["spec"]["containers"][0]["image"] == "lm:1", "a pod of the new image")


def test_a_missing_claim_and_an_unbound_one_are_reported(scene):
    scene.add_node("a", gpus=1)
    scene.apply(checkpoint={"claimName": "runs"})
    scene.status(phase="Pending", reason="ClaimNotFound")
    assert scene.pods(0) == []
    scene.add_claim(bound=False)
    assert "the claim runs is not bound" in scene.status(reason="ClaimNotBound")["message"]


def test_a_paused_job_keeps_its_folder_and_what_is_above_and_below_it(scene):
    scene.add_node("a", gpus=8)
    scene.add_claim()
    scene.apply(checkpoint={"claimName": "runs", "path": "team/lm"})
    scene.train(1)
    scene.edit(suspend=True)
    scene.status(phase="Suspended")
    scene.end(scene.server.request("GET", f"{scene.core}/pods")["items"][0], 0)
    for name, path in (("same", "team/lm"), ("below", "team/lm/checkpoints"), ("above", "team"), ("root", ".")):
        scene.apply(name, checkpoint={"claimName": "runs", "path": path})
        assert "in use by the job lm" in scene.status(name, reason="OutputInUse")["message"]
    scene.apply("beside", checkpoint={"claimName": "runs", "path": "team/lm2"})
    scene.train(1, "beside")


def test_a_job_in_a_bucket_can_be_paused_and_keeps_its_folder(scene):
    scene.add_node("a", gpus=8)
    scene.apply(checkpoint={"uri": "s3://runs/lm/"})
    scene.train(1)
    scene.edit(suspend=True)
    assert scene.status(phase="Suspended")["outputPath"] == "s3://runs/lm"
    scene.apply("same", checkpoint={"uri": "s3://runs/lm"})
    assert "uri: s3://runs/lm is in use by the job lm" in scene.status("same", reason="OutputInUse")["message"]


def test_one_job_at_a_time_writes_to_a_path(scene):
    scene.add_node("a", gpus=8)
    scene.add_claim()
    scene.apply("first", checkpoint={"claimName": "runs", "path": "lm-1"})
    (pod,) = scene.pods(1, "first")
    scene.apply("second", checkpoint={"claimName": "runs", "path": "./lm-1/"})
    assert "in use by the job first" in scene.status("second", reason="OutputInUse")["message"]

    scene.server.request("DELETE", f"{scene.jobs}/first")
    scene.status(
        "second", message="spec.checkpoint.path: lm-1 on the claim runs is in use by the pods of a deleted job"
    )
    scene.vanish(pod)
    scene.train(1, "second")
