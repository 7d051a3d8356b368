"""Several jobs on one cluster, with the real scheduler and the real quota and HPA controllers."""

import re
import time

import pytest

from steadystep.contract import env
from steadystep.contract.settings import JobSettings
from support.apiserver import eventually
from support.documents import template
from support.fault_proxy import Fault
from support.operator_rig import ON_CLAIM, name_of, uids, variables_of
from support.scripted_agent import progress

pytestmark = pytest.mark.usefixtures("controllers")

ZONE = "topology.kubernetes.io/zone"
PRODUCT = "nvidia.com/gpu.product"
GPUS = "requests.nvidia.com/gpu"


def of_class(name):
    return template({"priorityClassName": name})


def backdate(scene, name, field, seconds):
    status = {"internal": {field: time.time() - seconds}}
    scene.server.request("PATCH", f"{scene.jobs}/{name}/status", {"status": status})


def causes(status):
    return [(one["cause"], one["toWorldSize"]) for one in status["resizes"]]


def test_an_urgent_job_shrinks_another_which_grows_back(scene):
    scene.add_node("a", gpus=4)
    scene.add_priority_class("urgent", 100)
    scene.apply(replicas=4, minReplicas=2, backoffLimit=0)
    scene.train(4)
    before = scene.pods(4)

    scene.apply("hurry", replicas=2, minReplicas=2, template=of_class("urgent"))
    assert "shrunk from 4 to 2" in scene.status(phase="Running", replicas=2, reason="Preempted")["message"]
    scene.status("hurry", phase="Pending", reason="AwaitingRoom")
    assert scene.pods(0, "hurry") == []
    scene.clear_leavers(2)
    scene.train(2, "hurry")
    cluster = {name.removeprefix("steadystep_cluster_"): value for name, value in scene.operator.metrics().items()}
    assert [cluster[name] for name in ("gpus_free", "gpus_held", "gpus_wanted", "jobs_waiting")] == [0, 4, 6, 0]
    waited = scene.operator.metrics(namespace=scene.namespace, trainingjob="hurry")
    assert waited["steadystep_job_waiting_seconds_total"] > 0

    scene.delete("hurry")
    for pod in scene.pods(2, "hurry"):
        scene.vanish(pod)
    scene.train(4)
    assert causes(scene.status(reason=None, failures=0)) == [("preemption", 2), ("scale", 4)]
    assert uids(scene.pods(4)[:2]) == uids(before[:2])


def test_room_that_comes_free_pod_by_pod_is_kept_for_the_job_that_it_was_taken_for(scene):
    scene.add_node("a", gpus=4)
    scene.add_priority_class("urgent", 100)
    scene.apply(replicas=4, minReplicas=2)
    scene.train(4)
    slow = f"{scene.core}/pods/{name_of(scene.pods(4)[-1])}"
    scene.server.request("PATCH", slow, {"metadata": {"finalizers": ["example.com/slow"]}})

    scene.apply("hurry", replicas=2, minReplicas=2, template=of_class("urgent"))
    scene.clear_leavers(2)
    eventually(lambda: scene.operator.metrics()["steadystep_cluster_gpus_free"] == 1, "one pod to be gone")
    scene.status("hurry", reason="AwaitingRoom")
    scene.server.request("PATCH", slow, {"metadata": {"finalizers": None}})
    scene.train(2, "hurry")
    made = re.findall(rf"{scene.namespace}/\S+: made pod", scene.operator.log.read_text())
    assert len(made) == 4 + 2


def test_a_job_is_paused_only_by_a_class_that_preempts_and_comes_back(scene):
    scene.add_node("a", gpus=2)
    scene.add_claim()
    scene.add_priority_class("low", -1)
    scene.add_priority_class("patient", 100, preemptionPolicy="Never")
    scene.add_priority_class("usual", 10, globalDefault=True)
    scene.apply(replicas=2, minReplicas=2, backoffLimit=0, checkpoint=ON_CLAIM, template=of_class("low"))
    main, _ = scene.train(2)
    main.say(progress=progress(30), last_checkpoint=30)
    scene.apply("patient", template=of_class("patient"))
    scene.status("patient", reason="InsufficientCapacity")
    assert scene.operator.metrics()["steadystep_cluster_jobs_waiting"] == 1
    scene.server.request("DELETE", f"{scene.jobs}/patient")
    assert len(main.generations) == 1

    scene.apply("usual")
    status = scene.status(phase="Pending", reason="Preempted", replicas=0, lastCheckpoint=30)
    assert "paused for a more urgent job" in status["message"]
    assert (main.generations[-1].halt, main.generations[-1].cause) == (True, "preemption")
    assert scene.event("Preempted")["type"] == "Warning"
    scene.clear_leavers(2)
    (pod,) = scene.pods(1, "usual")

    scene.delete("usual")
    scene.vanish(pod)
    scene.train(2)
    scene.status(reason=None, failures=0)


def test_a_missing_priority_class_is_named_and_can_be_added(scene):
    scene.add_node("a", gpus=1)
    scene.apply(template=of_class("urgnet"))
    assert (
        "priorityClassName: there is no PriorityClass urgnet" in scene.status(reason="PriorityClassNotFound")["message"]
    )
    scene.add_priority_class("urgnet", 7)
    assert scene.pods(1)[0]["spec"]["priority"] == 7


def test_nothing_is_taken_in_vain_and_a_large_job_does_not_starve(scene):
    for node in "ab":
        scene.add_node(node, gpus=4)
        scene.add_stranger(f"on-{node}", node, gpus=2)
    scene.add_priority_class("urgent", 100)
    scene.apply("large", gpusPerReplica=4, template=of_class("urgent"))
    scene.status("large", reason="InsufficientCapacity")
    scene.apply("small", template=of_class("urgent"))
    (agent,) = scene.train(1, "small")
    (other,) = {"a", "b"} - {scene.node_of(scene.pods(1, "small")[0])}

    scene.operator.kill()
    backdate(scene, "large", "waitingSince", 301)
    scene.operator.start()
    scene.apply("later", replicas=2, minReplicas=2, template=of_class("urgent"))
    assert "set aside for a larger job" in scene.status("later", reason="InsufficientCapacity")["message"]
    assert scene.operator.metrics()["steadystep_cluster_longest_wait_seconds"] > 300
    scene.vanish({"metadata": {"name": f"on-{other}"}})
    assert scene.node_of(scene.pods(1, "large")[0]) == other
    assert len(agent.generations) == 1


def test_a_quota_bounds_a_job_and_keeps_out_one_whose_minimum_is_above_it(scene):
    scene.add_node("a", gpus=8)
    scene.add_quota({GPUS: "3"})
    scene.apply("large", replicas=4, minReplicas=4)
    message = scene.status("large", phase="Pending", reason="InsufficientCapacity")["message"]
    assert f"quota team allows 3 more {GPUS}" in message
    scene.apply(replicas=8, minReplicas=2)
    scene.train(3)
    assert "wants 8 replicas, has 3: quota team allows 0 more" in scene.status()["message"]
    assert scene.pods(0, "large") == []

    scene.server.request("PATCH", f"{scene.core}/resourcequotas/team", {"spec": {"hard": {GPUS: "7"}}})
    scene.train(4, "large")
    assert scene.events("PodRefused") == []


def test_a_scoped_quota_counts_only_its_class_under_an_operator_held_to_the_namespace(bare_scene, start_operator):
    scene = bare_scene
    scene.add_node("a", gpus=8)
    scene.add_priority_class("urgent", 100)
    start_operator(f"--namespace={scene.namespace}")
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["urgent"]}
    scene.add_quota({"pods": "1"}, scopeSelector={"matchExpressions": [scope]})
    scene.apply(replicas=3)
    scene.pods(3)
    scene.apply("hurry", replicas=3, template=of_class("urgent"))
    scene.train(1, "hurry")
    assert "quota team allows 0 more pods" in scene.status("hurry")["message"]


def test_a_job_stays_within_a_zone_and_an_unknown_key_is_named(scene):
    for node, zone in (("a", "east"), ("b", "west"), ("c", "west"), ("d", "north")):
        scene.add_node(node, 1, {ZONE: zone})
    scene.apply(replicas=3, placement={"within": "rack"})
    assert (
        f"rack is none of the operator's topology keys: {ZONE}" in scene.status(reason="UnknownTopologyKey")["message"]
    )
    scene.edit(placement={"within": ZONE})
    assert {scene.node_of(pod) for pod in scene.pods(2)} == {"b", "c"}
    assert f"2 nodes outside its {ZONE}" in scene.status(reason="InsufficientCapacity")["message"]


def test_ranks_follow_the_topology_and_the_farthest_pod_leaves_first(scene):
    scene.add_node("a", 1, {ZONE: "east"})
    scene.apply(replicas=3)
    scene.train(1)
    scene.add_node("b", 1, {ZONE: "west"})
    scene.train(2)
    scene.add_node("c", 1, {ZONE: "east"})
    main, far, near = scene.train(3)
    assert [seat.name for seat in main.generations[-1].seats] == [main.name, near.name, far.name]
    scene.scale(2)
    assert causes(scene.status(replicas=2, resizeCounts={"scale": 3}))[-1] == ("scale", 2)
    assert [name_of(pod) for pod in scene.pods(2)] == [main.name, near.name]


def test_a_scattered_job_is_pulled_together_once_it_has_been_left_alone(scene):
    scene.add_node("a", 2, {ZONE: "east"})
    scene.add_node("b", 1, {ZONE: "west"})
    scene.apply(replicas=3, backoffLimit=0)
    scene.train(3)
    far = scene.pods(3)[2]
    scene.add_node("c", 1, {ZONE: "east"})
    scene.edit(backoffLimit=1)
    assert scene.status()["resizes"] == []

    backdate(scene, "lm", "regroupedAt", 601)
    assert scene.node_of(scene.replacement(far, count=3)) == "c"
    scene.train(3)
    assert causes(scene.status(resizeCounts={"move": 2}, failures=0)) == [("move", 2), ("move", 3)]


def test_a_job_without_a_claim_keeps_its_only_trained_pod_until_a_joiner_has_the_state(scene):
    scene.add_node("a", 1, {"pool": "scarce"})
    scene.add_priority_class("urgent", 100)
    scene.apply(replicas=2)
    (first,) = scene.train(1)
    scene.add_node("b", 1)
    joiner = scene.pods(2)[1]
    scene.apply("hurry", template=template({"priorityClassName": "urgent", "nodeSelector": {"pool": "scarce"}}))
    scene.status(reason="Preempted")
    scene.start(joiner)
    scene.clear_leavers(1)
    assert scene.node_of(scene.pods(1, "hurry")[0]) == "a"
    assert [len(generation.seats) for generation in first.generations] == [1, 2, 1]
    assert not any(generation.halt for generation in first.generations)


def test_missing_replicas_show_as_pending_pods_until_there_is_room(scene):
    def placeholders(count):
        def found():
            pods = scene.server.request("GET", f"{scene.core}/pods?labelSelector=steadystep.dev/placeholder=lm")[
                "items"
            ]
            return len(pods) == count and all(pod["status"].get("conditions") for pod in pods) and [pods]

        return eventually(found, f"{count} placeholders")[0]

    scene.add_node("a", 1, {ZONE: "east"})
    scene.add_quota({GPUS: "4"})
    scene.apply(replicas=9, minReplicas=2, placement={"wakeAutoscaler": True, "within": ZONE})
    for pod in placeholders(4):
        (condition,) = pod["status"]["conditions"]
        assert (condition["type"], condition["status"], condition["reason"]) == (
            "PodScheduled",
            "False",
            "Unschedulable",
        )
        assert "nodeName" not in pod["spec"]
        assert list(pod["spec"]["affinity"]) == ["podAffinity"]
        assert pod["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"] == "1"
    assert scene.pods(0) == []

    scene.add_node("b", 2, {ZONE: "east"})
    scene.train(3)
    eventually(lambda: placeholders(1)[0]["spec"].get("nodeSelector") == {ZONE: "east"}, "one for the job's zone")
    scene.add_node("c", 8, {ZONE: "east"})
    scene.train(4)
    assert placeholders(0) == []
    assert scene.events("PodRefused") == []


def test_a_refused_placeholder_is_reported_and_holds_nothing_up(bare_scene, start_operator, proxy):
    scene = bare_scene
    proxy.fault = lambda call: Fault(403) if call.method == "PUT" and "/pods/" in call.path else None
    start_operator(via=proxy)
    scene.add_node("a", gpus=1)
    scene.apply(replicas=2, placement={"wakeAutoscaler": True})
    assert scene.event("PlaceholderRefused")["type"] == "Warning"
    scene.train(1)


def test_each_pod_gets_the_limit_of_its_product_and_bitwise_avoids_smaller_ones(scene):
    for node, product in (("a", "Small"), ("b", "Large"), ("c", "Unlisted")):
        scene.add_node(node, 1, {PRODUCT: product})
    batch = {"globalSize": 96, "maxMicroSize": 16, "maxMicroSizeByProduct": {"Small": 4, "Large": 32}, "balance": False}
    scene.apply(replicas=3, batch=batch)
    found = {}
    for pod in scene.pods(3):
        variables = variables_of(pod)
        settings = JobSettings.model_validate_json(variables[env.SETTINGS])
        assert (settings.balance, settings.experiment.max_micro_batch_size) == (False, 16)
        sizes = variables["STEADYSTEP_ACCUMULATION_STEPS"], variables["STEADYSTEP_MICRO_BATCH_SIZE"]
        found[scene.node_of(pod)] = (*sizes, settings.device_micro_batch_size)
    assert found == {"a": ("8", "4", 4), "b": ("1", "32", 32), "c": ("2", "16", None)}

    scene.scale(0)
    scene.clear_leavers(3)
    scene.apply("exact", replicas=3, batch=batch, reproducibility="Bitwise")
    scene.status("exact", reason="InsufficientCapacity")
    sizes = {scene.node_of(pod): variables_of(pod)["STEADYSTEP_MICRO_BATCH_SIZE"] for pod in scene.pods(2, "exact")}
    assert sizes == {"b": "16", "c": "16"}


def test_a_horizontal_pod_autoscaler_drives_replicas(scene):
    scene.add_node("a", gpus=8)
    scene.apply()
    scene.train(1)
    autoscalers = f"/apis/autoscaling/v2/namespaces/{scene.namespace}/horizontalpodautoscalers"
    target = {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "name": "lm"}
    spec = {"scaleTargetRef": target, "minReplicas": 3, "maxReplicas": 4}
    scene.server.request("POST", autoscalers, {"metadata": {"name": "lm"}, "spec": spec})
    scene.train(3)
    scene.server.request("PATCH", f"{autoscalers}/lm", {"spec": {"minReplicas": 1, "maxReplicas": 2}})
    assert causes(scene.status(replicas=2, resizeCounts={"scale": 2})) == [("scale", 3), ("scale", 2)]

    def has_read_the_selector():
        conditions = scene.server.request("GET", f"{autoscalers}/lm")["status"].get("conditions", ())
        return any(one["reason"] == "FailedGetResourceMetric" for one in conditions)  # there is no metrics server

    eventually(has_read_the_selector, "the controller to ask for the pods' metrics")
    scene.server.request("DELETE", autoscalers)
