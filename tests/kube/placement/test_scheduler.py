"""The real scheduler has the last word, on rules that the allocator knows and on those that it does not."""

import time

import pytest

from steadystep_operator.api.model import timestamp
from support.apiserver import eventually
from support.documents import HOST, ZONE, apart, template
from support.operator_rig import ON_CLAIM, name_of, uids

pytestmark = pytest.mark.usefixtures("controllers")

URGENT = {"priorityClassName": "urgent"}


def nodes_of(scene, count, name="lm"):
    return sorted(scene.node_of(pod) for pod in scene.pods(count, name))


def add_neighbour(scene, node, labels, **spec):
    pod = {"nodeName": node, "containers": [{"name": "main", "image": "any"}], **spec}
    return scene.server.request(
        "POST", f"{scene.core}/pods", {"metadata": {"name": "neighbour", "labels": labels}, "spec": pod}
    )


def test_a_zonal_volume_keeps_the_job_in_its_zone(scene):
    scene.add_node("a", 4, {ZONE: "1"})
    scene.add_node("b", 1, {ZONE: "2"})
    scene.add_claim(on={ZONE: "2"})
    scene.apply(replicas=2, checkpoint=ON_CLAIM)
    scene.train(1)
    assert "1 node where its volume cannot be mounted" in scene.status()["message"]
    assert [pod["spec"]["nodeName"] for pod in scene.pods_ever()] == ["b"]


def test_a_namespaces_node_selector_is_known_beforehand(scene):
    scene.add_node("a", 1)
    scene.add_node("b", 4, {"pool": "team"})
    selector = {"scheduler.alpha.kubernetes.io/node-selector": "pool=team"}
    scene.server.request("PATCH", scene.core, {"metadata": {"annotations": selector}})
    scene.apply()
    assert nodes_of(scene, 1) == ["b"]
    assert len(scene.pods_ever()) == 1


@pytest.mark.parametrize("rule", [{"hostNetwork": True}, apart(HOST)], ids=["a port of the host", "anti-affinity"])
def test_pods_that_cannot_share_a_node_are_spread_at_the_first_try(scene, rule):
    for name in "abc":
        scene.add_node(name, 4)
    scene.apply(replicas=3, minReplicas=3, template=template(rule))
    assert nodes_of(scene, 3) == ["a", "b", "c"]
    assert len(scene.pods_ever()) == 3


def test_a_gang_that_fits_only_in_part_holds_nothing_until_the_cluster_changes(scene):
    scene.add_node("a", 2)
    scene.apply(replicas=2, minReplicas=2, template=template(apart(HOST)))
    assert "anti-affinity" in scene.status(reason="Unschedulable")["message"]
    scene.clear_leavers(1)
    status = scene.status(phase="Pending", reason="Unschedulable", failures=0)
    assert "anti-affinity" in status["message"]
    assert (scene.pods(0), len(scene.pods_ever())) == ([], 2)

    scene.add_node("b", 2)
    assert nodes_of(scene, 2) == ["a", "b"]
    assert len(scene.pods_ever()) == 4


def test_another_pods_anti_affinity_sends_the_job_elsewhere(scene):
    add_neighbour(scene, "a", {}, **apart(HOST))
    scene.add_node("a", 1)
    scene.add_node("b", 4)
    scene.apply()
    assert nodes_of(scene, 1) == ["b"]


@pytest.mark.parametrize("cause", ["volume", "anti-affinity", "affinity", "Pod Security"])
def test_nothing_is_taken_for_an_urgent_job_that_could_not_be_placed(scene, cause):
    scene.add_node("a", 4, {ZONE: "1"})
    scene.add_priority_class("urgent", 100)
    scene.add_claim()
    scene.add_claim("far", on={ZONE: "2"})
    scene.apply("victim", replicas=4, checkpoint=ON_CLAIM)
    scene.train(4, "victim")
    before = uids(scene.pods(4, "victim"))
    beside = {"labelSelector": {"matchLabels": {"app": "cache"}}, "topologyKey": HOST}
    rule, reason, words = {
        "volume": ({}, "InsufficientCapacity", "its volume cannot be mounted"),
        "anti-affinity": (apart(HOST), "Unschedulable", "anti-affinity"),
        "affinity": (
            {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [beside]}}},
            "Unschedulable",
            "pod affinity",
        ),
        "Pod Security": ({"hostPID": True}, "PodRefused", "violates PodSecurity"),
    }[cause]
    scene.server.request(
        "PATCH", scene.core, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    )

    storage = {"claimName": "far"} if cause == "volume" else {}
    scene.apply(replicas=2, minReplicas=2, template=template(URGENT | rule), checkpoint=storage)
    assert words in scene.status(phase="Pending", reason=reason)["message"]
    assert uids(scene.pods(4, "victim")) == before
    assert not scene.status("victim", phase="Running", replicas=4).get("resizes")


def test_room_is_made_where_probes_have_shown_that_the_pods_can_go(scene):
    scene.add_node("a", 2)
    scene.add_node("b", 2)
    scene.add_priority_class("urgent", 100)
    scene.add_quota({"requests.cpu": "100"})
    asks = {"resources": {"requests": {"cpu": "1"}}}
    scene.apply("victim", replicas=4, template=template(**asks))
    scene.train(4, "victim")
    scene.apply(replicas=2, minReplicas=2, template=template(URGENT | apart(HOST), **asks))
    scene.clear_leavers(2)
    eventually(lambda: not any("steadystep.dev/probe" in pod["metadata"]["labels"] for pod in scene.pods(2)), "workers")
    assert nodes_of(scene, 2) == nodes_of(scene, 2, "victim") == ["a", "b"]
    assert sum(name_of(pod).startswith("victim") for pod in scene.pods_ever()) == 4


def test_a_recreated_job_does_not_stop_for_a_size_that_cannot_be_placed(scene):
    scene.add_node("a", 4)
    scene.apply(resizeStrategy="Recreate", template=template(apart(HOST)))
    scene.set_containers((before := scene.pods(1))[0], {"trainer": {"running": {}}}, phase="Running", podIP="127.0.0.9")
    scene.status(phase="Running")
    scene.scale(2)
    assert "anti-affinity" in scene.status(phase="Running", reason="Unschedulable")["message"]
    assert uids(scene.pods(1)) == uids(before)


def test_a_claim_for_one_node_keeps_the_pods_where_it_is_mounted(scene):
    scene.add_claim(mode="ReadWriteOnce")
    add_neighbour(scene, "b", {}, volumes=[{"name": "runs", "persistentVolumeClaim": ON_CLAIM}])
    scene.add_node("a", 3)
    scene.add_node("b", 2)
    scene.apply(replicas=3, checkpoint=ON_CLAIM)
    scene.train(2)
    assert nodes_of(scene, 2) == ["b", "b"]
    assert "the claim runs is ReadWriteOnce" in scene.status()["message"]


def test_a_claim_for_one_pod_is_named(scene):
    scene.add_node("a", 4)
    scene.add_claim(mode="ReadWriteOncePod")
    scene.apply(replicas=2, checkpoint=ON_CLAIM)
    scene.train(1)
    assert "ReadWriteOncePod" in scene.status(reason="VolumeNotShared")["message"]


def test_a_pod_that_is_stuck_creating_is_told_of_in_the_kubelets_words_and_then_goes_elsewhere(scene):
    def bound_at(moment):
        conditions = [{"type": "PodScheduled", "status": "True", "lastTransitionTime": moment}]
        scene.set_containers(stuck, {"trainer": {"waiting": {"reason": "ContainerCreating"}}}, conditions=conditions)

    scene.add_node("a", 1)
    scene.add_node("b", 1)
    scene.apply(backoffLimit=0)
    (stuck,) = scene.pods(1)
    subject = {"kind": "Pod", "namespace": scene.namespace, "name": name_of(stuck), "uid": uids([stuck])[0]}
    event = {
        "metadata": {"name": "mount"},
        "involvedObject": subject,
        "type": "Warning",
        "message": "Multi-Attach error",
    }
    scene.server.request("POST", f"{scene.core}/events", event)
    first = scene.node_of(stuck)
    bound_at(timestamp(time.time() - 90))
    assert "Multi-Attach error" in scene.status(reason="ContainerCreating")["message"]
    bound_at(timestamp(time.time() - 400))
    assert {first, scene.node_of(scene.replacement(stuck))} == {"a", "b"}


def test_what_admission_adds_to_a_pod_opens_the_nodes_that_take_it(scene):
    taints = [
        {"key": key, "value": "yes", "effect": "NoSchedule"} for key in ("sandbox", "example.com/efa", "nvidia.com/gpu")
    ]
    scene.add_node("a", 1, more={"example.com/efa": "1"}, taints=taints)
    scheduling = {"tolerations": [{"key": "sandbox", "operator": "Exists"}]}
    runtime = {"metadata": {"name": scene.namespace}, "handler": "any", "scheduling": scheduling}
    scene.server.request("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    pod = {
        "runtimeClassName": scene.namespace,
        "tolerations": [{"key": "nvidia.com/gpu", "value": "other"}],
        "resources": {"limits": {"cpu": "64"}},
    }
    scene.apply(template=template(pod, resources={"requests": {"cpu": "1"}, "limits": {"example.com/efa": "1"}}))
    assert nodes_of(scene, 1) == ["a"]


def test_a_limit_range_and_a_quota_that_admit_too_few_pods_leave_the_job_with_none(scene):
    scene.add_node("a", 4)
    limits = [{"type": "Container", "defaultRequest": {"cpu": "1"}}]
    scene.server.request(
        "POST", f"{scene.core}/limitranges", {"metadata": {"name": "team"}, "spec": {"limits": limits}}
    )
    scene.add_quota({"requests.cpu": "2"})
    scene.apply(replicas=3, minReplicas=3)
    assert "quota team allows 2 more requests.cpu" in scene.status(reason="InsufficientCapacity")["message"]
    assert scene.pods_ever() == []


def test_a_gated_pod_is_named_and_keeps_no_other_job_waiting(scene):
    scene.add_node("a", 1)
    scene.apply(template=template({"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}))
    assert "kueue.x-k8s.io/admission" in scene.status(reason="SchedulingGated")["message"]
    scene.apply("next")
    scene.train(1, "next")


def test_time_sliced_gpus_take_one_worker_of_a_job(scene):
    for name in "ab":
        scene.add_node(name, 4, {"nvidia.com/gpu.replicas": "4"})
    scene.apply(replicas=3)
    assert nodes_of(scene, 2) == ["a", "b"]
    assert "2 nodes with time-sliced GPUs" in scene.status(reason="InsufficientCapacity")["message"]


def test_placeholders_outnumber_the_free_room_and_make_up_a_size_that_the_job_can_use(scene):
    def count(name):
        path = f"{scene.core}/pods?labelSelector=steadystep.dev/placeholder={name}"
        return len(scene.server.request("GET", path)["items"])

    scene.add_node("a", 64)
    wakes = {"placement": {"wakeAutoscaler": True}}
    scene.apply(replicas=72, minReplicas=72, **wakes)
    eventually(lambda: count("lm") == 72, "a placeholder for each replica")
    scene.apply(
        "exact", replicas=7, resizeStrategy="Recreate", template=template({"nodeSelector": {"new": "1"}}), **wakes
    )
    eventually(lambda: count("exact") == 5, "placeholders for 5, the largest size that divides the batch")
    scene.status("exact", reason="InsufficientCapacity")
    assert count("exact") == 5
