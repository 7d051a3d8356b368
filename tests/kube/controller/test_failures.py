"""How pods and jobs end, on a running operator."""

import time

import pytest

from steadystep.contract.messages import Exit, Report
from steadystep_operator.api.model import timestamp
from support.apiserver import eventually, program, running
from support.documents import template
from support.operator_rig import ON_CLAIM, condition, name_of, uids, variables_of
from support.scripted_agent import HEARTBEAT_SECONDS, progress

EVICTION = {"apiVersion": "policy/v1", "kind": "Eviction"}
DONE = Report(phase="finished", generation=1, holds_state=True, is_main=True, exit=Exit(code=0))


def test_success_keeps_the_ended_pods_and_removes_one_that_never_joined(scene):
    scene.add_node("a", gpus=8)
    scene.apply(replicas=2)
    agents = scene.train(2)
    scene.scale(3)
    scene.pods(3)
    for agent in agents:
        agent.say(phase="finished", exit=Exit(code=0))
    scene.server.kubectl("wait", "-n", scene.namespace, "tj/lm", "--for=condition=Succeeded", "--timeout=60s")
    assert [name_of(pod) for pod in scene.pods(2)] == [agent.name for agent in agents]
    assert scene.event("Succeeded")["type"] == "Normal"


@pytest.mark.parametrize("restart", [False, True], ids=["a moment behind", "not heard since a restart"])
@pytest.mark.parametrize("first", [0, 1], ids=["main", "peer"])
def test_a_worker_that_is_heard_to_finish_after_the_other_has_exited_is_left_to_end(scene, first, restart):
    scene.add_node("a", gpus=2)
    scene.apply(replicas=2)
    late = scene.train(2)[1 - first]
    pods = scene.pods(2)
    with late.held_back():
        if restart:
            scene.operator.kill()
        scene.end(pods[first], 0, message=Report(**dict(DONE) | {"is_main": first == 0}).model_dump_json())
        if restart:
            scene.operator.start()
        eventually(lambda: scene.status()["internal"]["ended"], "the operator to see the exit")
        assert scene.status()["phase"] == "Running"
        late.say(phase="finished", exit=Exit(code=0))
    assert scene.status(phase="Succeeded")["internal"]["nextSerial"] == 2
    assert uids(scene.pods(2)) == uids(pods)


def test_the_termination_message_is_evidence_and_a_sidecar_holds_nothing_up(scene):
    scene.add_node("a", gpus=1)
    pod_template = template()
    pod_template["spec"]["containers"].insert(0, {"name": "proxy", "image": "proxy"})
    scene.apply(template=pod_template)
    scene.train(1)
    ended = {"terminated": {"exitCode": 0, "message": DONE.model_dump_json()}}
    scene.set_containers(scene.pods(1)[0], {"proxy": {"running": {}}, "trainer": ended})
    assert condition(scene.status(phase="Succeeded"), "Succeeded") == ("True", "Completed")
    assert scene.pods(0) == []


def test_a_script_that_raises_is_retried_and_then_fails_the_job(scene):
    scene.add_node("a", gpus=1)
    scene.apply(backoffLimit=1)
    raised = Report(exit=Exit(code=1, message="ZeroDivisionError: division by zero")).model_dump_json()
    (first,) = scene.pods(1)
    scene.end(first, 1, message=raised)
    assert "ZeroDivisionError" in scene.status(reason="BackOff", failures=1)["message"]

    second = scene.replacement(first)
    scene.end(second, 1, message=raised)
    status = scene.status(phase="Failed", failures=2)
    assert condition(status, "Failed") == ("True", "BackoffLimitExceeded")
    assert status["message"] == "ZeroDivisionError: division by zero"
    assert name_of(scene.pods(1)[0]) == name_of(second)


def test_an_evicted_pod_is_replaced_at_no_cost(scene):
    scene.add_node("a", gpus=8)
    scene.apply(replicas=2, backoffLimit=0)
    main, _ = scene.train(2)
    evicted = scene.pods(2)[1]
    scene.server.request("DELETE", f"{scene.core}/pods/{name_of(evicted)}")
    scene.status(resizeCounts={"drain": 1})
    scene.end(evicted, 137)
    assert scene.train(2)[0] is main
    assert scene.status(resizeCounts={"drain": 2})["failures"] == 0


def test_a_job_without_a_claim_never_starts_over_in_silence(scene):
    scene.add_node("a", gpus=8)
    scene.apply()
    (agent,) = scene.train(1)
    figures = dict.fromkeys(["step", "totalSteps", "samples", "worldSize", "microBatchSize", "accumulationSteps"], 9)
    agent.say(progress=Report.model_validate({"progress": figures}).progress)
    scene.status(step=9)
    (lost,) = scene.pods(1)
    scene.vanish(lost)
    scene.replacement(lost)
    scene.train(1)[0].resume(0)
    assert "after step 9" in scene.event("RestartedFromZero")["message"]
    assert condition(scene.status(step=0), "ProgressLost") == ("True", "RestartedFromZero")


def test_an_image_without_steadystep_fails_the_job_and_says_so(scene):
    scene.add_node("a", gpus=1)
    scene.apply(template=template())
    detail = 'exec: "steadystep-agent": executable file not found in $PATH'
    scene.end(scene.pods(1)[0], 128, reason="StartError", message=detail)
    assert "install steadystep in the image" in scene.status(phase="Failed")["message"]


def test_a_failed_init_container_is_blamed_and_not_the_sidecar_that_was_stopped_with_it(scene):
    scene.add_node("a", gpus=1)
    before = [{"name": "proxy", "image": "proxy", "restartPolicy": "Always"}, {"name": "fetch", "image": "fetch"}]
    scene.apply(backoffLimit=0, template=template({"initContainers": before}))
    common = {"image": "any", "imageID": "", "ready": False, "restartCount": 0}
    ended = [
        {"name": "proxy", "state": {"terminated": {"exitCode": 143}}, **common},
        {"name": "fetch", "state": {"terminated": {"exitCode": 1, "message": "no such bucket"}}, **common},
    ]
    scene.set_containers(scene.pods(1)[0], {}, phase="Failed", initContainerStatuses=ended)
    assert scene.status(phase="Failed")["message"] == "init container fetch ended with code 1 (Error): no such bucket"


def test_a_spec_that_only_the_operator_can_fault_fails_that_job_alone(scene):
    scene.add_node("a", gpus=1)
    scene.apply(
        "odd", learningRate={"schedule": "WarmupStableDecay", "peak": 1, "warmupFraction": 0.6, "decaySteps": 50}
    )
    scene.apply()
    assert "spec.learningRate.decaySteps" in scene.status("odd", phase="Failed", reason="InvalidSpec")["message"]
    scene.train(1)


def test_a_job_that_ended_while_the_operator_was_away_succeeds_and_stays_so(scene):
    scene.add_node("a", gpus=1)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM, backoffLimit=0)
    scene.train(1)
    (gone,) = scene.pods(1)
    scene.operator.kill()
    scene.end(gone, 0, message=DONE.model_dump_json())
    scene.vanish(gone)
    scene.operator.start()

    # Nothing is left to show that it ended, so a new pod must find the marker in the same folder.
    finder = scene.replacement(gone)
    assert variables_of(finder)["STEADYSTEP_OUTPUT_DIR"] == variables_of(gone)["STEADYSTEP_OUTPUT_DIR"]
    (agent,) = scene.train(1)
    agent.say(phase="finished", progress=progress(100), exit=Exit(code=0))
    final = scene.status(phase="Succeeded", step=100, failures=0)

    scene.vanish(finder)
    scene.edit(replicas=3, suspend=True)
    assert scene.status(phase="Succeeded")["conditions"] == final["conditions"]
    assert scene.pods(0) == []


def test_pods_that_are_scaled_away_and_exit_137_cost_nothing(scene):
    scene.add_node("a", gpus=4)
    scene.apply(replicas=4, backoffLimit=0)
    scene.train(4)
    pods = scene.pods(4)
    scene.scale(2)
    scene.status(replicas=2)
    for pod in pods[2:]:
        scene.end(pod, 137)
    scene.agents[name_of(pods[0])].say(progress=progress(8))
    scene.status(phase="Running", step=8, replicas=2, failures=0, reason=None)
    assert uids(scene.pods(2)) == uids(pods[:2])


def test_workers_that_are_all_evicted_and_exit_0_resume_and_say_from_where(scene):
    scene.add_node("a", gpus=4)
    scene.add_claim()
    scene.apply(replicas=2, backoffLimit=0, checkpoint=ON_CLAIM)
    scene.train(2)[0].say(progress=progress(30), last_checkpoint=20)
    scene.status(step=30)
    evicted = scene.pods(2)
    scene.server.request("DELETE", f"/apis/policy/v1/namespaces/{scene.namespace}/poddisruptionbudgets")
    for pod in evicted:
        scene.server.request(
            "POST", f"{scene.core}/pods/{name_of(pod)}/eviction", {**EVICTION, "metadata": {"name": name_of(pod)}}
        )
    for pod in evicted:
        scene.end(pod, 0)

    scene.replacement(evicted[1], count=2)
    # By the time that it is heard, it has passed the old step and saved again.
    scene.train(2)[0].resume(20, progress=progress(42), last_checkpoint=40)
    status = scene.status(phase="Running", step=42, lastCheckpoint=40, failures=0)
    assert condition(status, "ProgressLost") == ("True", "ResumedFromCheckpoint")
    assert "after step 30: resuming from the checkpoint of step 20" in scene.event("ResumedFromCheckpoint")["message"]


def test_a_loss_is_reported_even_if_the_worker_that_resumed_is_never_heard(scene):
    scene.add_node("a", gpus=4)
    scene.add_claim()
    scene.apply(replicas=2, checkpoint=ON_CLAIM)
    scene.train(2)[0].say(progress=progress(30), last_checkpoint=20)
    scene.status(step=30)
    lost = scene.pods(2)
    for pod in lost:
        scene.vanish(pod)
    scene.replacement(lost[1], count=2)
    _, successor = scene.train(2)
    scene.vanish(scene.pods(2)[0])
    eventually(lambda: successor.report.is_main, "the other worker to take over")
    successor.say(progress=progress(22))
    assert "after step 30: resuming from the checkpoint of step 20" in scene.event("ResumedFromCheckpoint")["message"]


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("Error", {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]}),
        ("Error", {"reason": "Evicted"}),
        ("Unknown", {}),
    ],
)
def test_preemption_node_pressure_and_a_reboot_cost_nothing(scene, reason, status):
    scene.add_node("a", gpus=1)
    scene.apply(backoffLimit=0)
    (pod,) = scene.pods(1)
    scene.set_containers(
        pod, {"trainer": {"terminated": {"exitCode": 255, "reason": reason}}}, phase="Failed", **status
    )
    scene.replacement(pod)
    assert scene.status(phase="Pending")["failures"] == 0


def test_running_out_of_memory_spends_a_retry_even_if_the_agent_reports_a_kill_first(scene):
    scene.add_node("a", gpus=2)
    scene.apply(backoffLimit=1)
    (first,) = scene.pods(1)
    scene.end(first, 137, reason="OOMKilled")
    assert "memory limit" in scene.status(reason="OOMKilled", failures=1)["message"]

    second = scene.replacement(first)
    scene.train(1)[0].say(exit=Exit(code=-9))
    scene.replacement(second)
    scene.end(second, 137, reason="OOMKilled")
    assert condition(scene.status(phase="Failed", failures=2), "Failed") == ("True", "OOMKilled")


def test_the_first_traceback_is_shown_and_not_what_it_did_to_the_peers(scene):
    scene.add_node("a", gpus=2)
    scene.apply(replicas=2, backoffLimit=0)
    scene.train(2)
    peer, culprit = scene.pods(2)
    scene.operator.kill()
    now = time.time()
    for pod, error, moment in ((peer, "Connection reset by peer", now + 2), (culprit, "KeyError: 'label'", now + 1)):
        scene.end(
            pod, 1, message=Report(exit=Exit(code=1, message=error)).model_dump_json(), finishedAt=timestamp(moment)
        )
    scene.operator.start()
    assert scene.status(phase="Failed", failures=1)["message"] == "KeyError: 'label'"


def test_the_pods_of_dead_nodes_are_not_waited_for_and_their_replacements_go_elsewhere(bare_scene, start_operator):
    scene = bare_scene
    operator = start_operator(heartbeat=HEARTBEAT_SECONDS, silence=8 * HEARTBEAT_SECONDS)
    for node in "abcde":
        scene.add_node(node, gpus=2)
    scene.apply(replicas=3, gpusPerReplica=2, backoffLimit=0)
    survivor, *_ = scene.train(3)
    _, running, terminating = scene.pods(3)
    dead = {scene.node_of(running), scene.node_of(terminating)}
    for pod in (running, terminating):
        scene.agents.pop(name_of(pod)).close()
        room = {"allocatable": {"nvidia.com/gpu": "8"}}  # so that only their silence speaks against these nodes
        scene.server.request("PATCH", f"/api/v1/nodes/{scene.node_of(pod)}/status", {"status": room})
    scene.server.request("DELETE", f"{scene.core}/pods/{name_of(terminating)}")

    def replaced():
        # One that is sent to a dead node may be removed before it is bound, so none is waited for.
        return all(pod["spec"].get("nodeName") not in (None, *dead) for pod in scene.pods(3))

    eventually(replaced, "replacements on other nodes")
    assert scene.train(3)[0] is survivor
    assert scene.status()["failures"] == 0
    for pod in (running, terminating):
        assert "deletionTimestamp" in scene.server.request("GET", f"{scene.core}/pods/{name_of(pod)}")["metadata"]
    assert " ERROR " not in operator.log.read_text()


def test_a_finished_job_is_deleted_after_its_ttl_and_its_claim_stays(scene):
    scene.add_node("a", gpus=2)
    scene.add_claim()
    scene.apply("unfinished", ttlSecondsAfterFinished=0)
    scene.apply(ttlSecondsAfterFinished=3600, checkpoint=ON_CLAIM)
    scene.train(1)[0].say(phase="finished", exit=Exit(code=0))
    scene.status(phase="Succeeded")
    scene.edit(ttlSecondsAfterFinished=1)
    eventually(lambda: not scene.server.serves(f"{scene.jobs}/lm"), "the job to be deleted")
    assert scene.server.serves(f"{scene.jobs}/unfinished")
    claim = scene.server.request("GET", f"{scene.core}/persistentvolumeclaims/runs")
    assert not claim["metadata"].keys() & {"ownerReferences", "deletionTimestamp"}


def test_nothing_holds_up_the_deletion_of_a_job_or_of_its_namespace(scene):
    scene.add_node("a", gpus=2)
    for name in ("lm", "other"):
        scene.apply(name)
        scene.train(1, name)
    pods = [*scene.pods(1), *scene.pods(1, "other")]
    controllers = [program("kube-controller-manager"), f"--kubeconfig={scene.server.kubeconfig()}"]
    controllers += ["--controllers=garbagecollector,namespace", "--leader-elect=false", "--secure-port=0"]
    with running(controllers, scene.server.folder / "controllers.log"):
        scene.server.request("DELETE", f"{scene.jobs}/lm?propagationPolicy=Foreground")
        scene.pods(0)
        scene.vanish(pods[0])  # as its kubelet would
        eventually(lambda: not scene.server.serves(f"{scene.jobs}/lm"), "the job to go")

        scene.operator.kill()
        scene.vanish(pods[1])
        scene.server.request("DELETE", scene.core)
        eventually(lambda: not scene.server.serves(scene.core), "the namespace to go without an operator")
