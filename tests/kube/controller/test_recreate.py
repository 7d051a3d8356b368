"""Jobs whose pods have no agent."""

import pytest

from steadystep_operator.api.model import timestamp
from support.apiserver import eventually
from support.documents import template
from support.operator_rig import name_of, variables_of

JOB = {
    "resizeStrategy": "Recreate",
    "batch": {"globalSize": 20, "maxMicroSize": 4},
    "checkpoint": {"claimName": "runs"},
    "template": template(command=["torchrun"], args=["train.py", "--batch=$(STEADYSTEP_MICRO_BATCH_SIZE)"]),
}


def run(scene, count, name="lm"):
    pods = scene.pods(count, name)
    for number, pod in enumerate(pods, start=1):
        scene.node_of(pod)
        scene.set_containers(pod, {"trainer": {"running": {}}}, phase="Running", podIP=f"127.0.0.{number}")
    scene.status(name, phase="Running", replicas=count)
    return pods


def started(scene, replicas, name="lm", gpus=8, **spec):
    scene.add_node("a", gpus)
    scene.add_claim()
    scene.apply(name, replicas=replicas, **JOB | spec)
    return run(scene, replicas, name)


def test_a_scale_replaces_every_pod_with_fresh_env_and_only_once_the_old_ones_have_gone(scene):
    before = started(scene, 2, "7b-run", backoffLimit=0)
    trainer, figures = before[1]["spec"]["containers"][0], variables_of(before[1])
    assert (trainer["command"], trainer["args"][1]) == (["torchrun"], "--batch=$(STEADYSTEP_MICRO_BATCH_SIZE)")
    assert [figures[f"STEADYSTEP_{name}"] for name in ("MICRO_BATCH_SIZE", "ACCUMULATION_STEPS")] == ["2", "5"]
    (service,) = scene.server.request("GET", f"{scene.core}/services")["items"]
    assert figures["PET_MASTER_ADDR"] == f"{before[0]['spec']['hostname']}.{name_of(service)}"
    assert (service["spec"]["clusterIP"], before[0]["spec"]["subdomain"]) == ("None", name_of(service))

    scene.edit("7b-run", template=template(command=["torchrun"], args=["other.py"]))
    scene.scale(4, "7b-run")
    scene.status("7b-run", phase="Resizing")
    scene.pods(0, "7b-run")
    scene.end(before[0], 0)  # as a script that saves on SIGTERM does
    scene.vanish(before[0])
    assert scene.status("7b-run", phase="Resizing")["internal"]["nextSerial"] == 2
    scene.vanish(before[1])
    pods = run(scene, 4, "7b-run")
    after = list(map(variables_of, pods))
    assert pods[0]["spec"]["containers"][0]["args"][0] == "train.py", "an edit of the template waits for a pause"

    assert [(one["PET_NODE_RANK"], one["PET_NNODES"]) for one in after] == [(rank, "4") for rank in "0123"]
    assert {(one["STEADYSTEP_MICRO_BATCH_SIZE"], one["STEADYSTEP_ACCUMULATION_STEPS"]) for one in after} == {("1", "5")}
    status = scene.status("7b-run", failures=0)
    assert [(one["cause"], one["fromWorldSize"], one["toWorldSize"]) for one in status["resizes"]] == [("scale", 2, 4)]


def test_only_sizes_that_divide_the_batch_are_granted_and_status_says_so(scene):
    before = started(scene, 2)
    scene.scale(3)
    message = scene.status(phase="Running", replicas=2)["message"]
    assert "wants 3 replicas, has 2" in message
    assert "must divide spec.batch.globalSize, 20" in message
    assert list(map(name_of, scene.pods(2))) == list(map(name_of, before))


def test_it_succeeds_when_every_pod_has_exited_with_0(scene):
    first, second = started(scene, 2)
    scene.end(first, 0)
    eventually(lambda: scene.status()["internal"]["ended"], "the operator to see the exit")
    scene.scale(4)
    assert scene.status(failures=0)["phase"] != "Succeeded"
    assert len(scene.pods(2)) == 2
    scene.end(second, 0)
    scene.status(phase="Succeeded")


def test_an_image_that_cannot_be_pulled_can_be_mended(scene):
    scene.add_node("a", gpus=2)
    scene.apply(replicas=2, resizeStrategy="Recreate", backoffLimit=0, template=template(image="lm:typo"))
    for pod in scene.pods(2):
        scene.node_of(pod)
        scene.set_containers(pod, {"trainer": {"waiting": {"reason": "ImagePullBackOff"}}})
    scene.status(reason="ImagePullBackOff")
    scene.edit(template=template(image="lm:1"))
    scene.clear_leavers(2)
    assert [pod["spec"]["containers"][0]["image"] for pod in run(scene, 2)] == ["lm:1", "lm:1"]
    assert scene.status(failures=0)["resizes"] == []


@pytest.mark.parametrize(("lasted", "phase"), [(59, "Succeeded"), (60, "Resizing")])
def test_an_exit_with_0_at_the_pods_deadline_is_no_success(scene, lasted, phase):
    (pod,) = started(scene, 1, backoffLimit=0, template=template({"activeDeadlineSeconds": 60}))
    # The kubelet may give the pod's phase and reason only in a later update.
    stopped = {"terminated": {"exitCode": 0, "finishedAt": timestamp(1000 + lasted)}}
    scene.set_containers(pod, {"trainer": stopped}, startTime=timestamp(1000))
    scene.status(phase=phase, failures=0)


def test_a_pause_does_not_wait_for_the_peer_of_a_pod_that_has_exited(scene):
    first, _ = started(scene, 2)
    scene.end(first, 0)
    scene.scale(0)
    scene.status(phase="Suspended")


def test_without_a_claim_it_can_be_paused_only_until_a_pod_runs(scene):
    scene.add_node("a", gpus=1)
    scene.apply(resizeStrategy="Recreate", template=template())
    scene.node_of(scene.pods(1)[0])
    scene.edit(suspend=True)
    scene.status(phase="Suspended")
    scene.clear_leavers(1)

    scene.edit(suspend=False)
    run(scene, 1)
    scene.edit(suspend=True)
    scene.status(phase="Running", reason="CannotPause")


def test_a_killed_pod_costs_no_retry_though_its_peer_is_seen_to_fail_with_it(scene):
    killed, peer = started(scene, 2, backoffLimit=0)
    scene.operator.kill()
    scene.end(killed, 137)
    scene.end(peer, 1, message="Connection closed by peer")
    scene.operator.start()
    scene.status(phase="Resizing", failures=0)


def test_without_a_claim_a_resize_says_that_the_output_is_lost(scene):
    started(scene, 2, checkpoint={})
    scene.scale(4)
    assert "spec.checkpoint.claimName" in scene.event("RestartedFromZero")["message"]


def test_a_lost_pod_costs_no_retry_though_its_peer_fails_but_a_failure_does(scene):
    lost, peer = started(scene, 2, backoffLimit=0)
    scene.vanish(lost)
    scene.pods(0)
    scene.end(peer, 1, message="Connection closed by peer")
    scene.vanish(peer)
    _, second = run(scene, 2)
    assert scene.status(failures=0)["resizeCounts"] == {"drain": 1}

    scene.end(second, 1, message="ZeroDivisionError")
    assert "ZeroDivisionError" in scene.status(phase="Failed")["message"]


@pytest.mark.parametrize("first_seen", ["stopping", "ended", "gone"])
def test_an_eviction_is_a_drain_however_late_it_is_seen(scene, first_seen):
    evicted, _ = started(scene, 2, backoffLimit=0)
    scene.operator.kill()
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(evicted)}}
    scene.server.request("POST", f"{scene.core}/pods/{name_of(evicted)}/eviction", eviction)
    if first_seen != "stopping":
        scene.end(evicted, 143)
    if first_seen == "gone":
        scene.vanish(evicted)
    scene.operator.start()
    assert scene.status(phase="Resizing", failures=0)["internal"]["recreation"]["cause"] == "drain"


def test_a_reboot_is_a_failure_that_costs_no_retry(scene):
    rebooted, _ = started(scene, 2, backoffLimit=0)
    scene.end(rebooted, 255, reason="Unknown")
    assert scene.status(phase="Resizing", failures=0)["internal"]["recreation"]["cause"] == "failure"


def test_a_node_that_dies_is_left_without_waiting_for_its_pods_to_be_evicted(scene):
    started(scene, 2, gpus=2, backoffLimit=0)
    scene.add_node("b", 2)
    silent = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    scene.server.request("PATCH", "/api/v1/nodes/a/status", silent)
    scene.clear_leavers(2)
    assert [scene.node_of(pod) for pod in run(scene, 2)] == ["b", "b"]


def test_it_pauses_at_zero_and_gives_way_to_an_urgent_job(scene):
    started(scene, 4, gpus=4)
    scene.add_priority_class("urgent", 1000)
    urgent = template()
    urgent["spec"]["priorityClassName"] = "urgent"
    scene.apply("urgent", template=urgent)
    scene.clear_leavers(4)
    run(scene, 2)
    assert scene.status(failures=0)["resizeCounts"] == {"preemption": 1}
    scene.pods(1, "urgent")

    scene.scale(0)
    scene.clear_leavers(2)
    scene.status(phase="Suspended", replicas=0)
