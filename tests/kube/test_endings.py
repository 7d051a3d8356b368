"""How pods and jobs end, on a running operator."""

from steadystep.contract.messages import Exit, Report
from support.apiserver import eventually
from support.documents import template
from support.operator_rig import condition, name_of

DONE = Report(phase="finished", generation=1, holds_state=True, is_main=True, exit=Exit(code=0))


def replacement(scene, pod):
    return eventually(lambda: [new for new in scene.pods(1) if name_of(new) != name_of(pod)], "another pod")[0]


def test_success_keeps_the_ended_pods_and_removes_one_that_never_joined(scene):
    scene.add_node("a", gpus=8)
    scene.apply(replicas=2)
    agents = scene.train(2)
    scene.scale(3)
    scene.pods(3)
    for agent in agents:
        agent.say(phase="finished")
    for agent in agents:
        agent.say(exit=Exit(code=0))
    scene.server.kubectl("wait", "-n", scene.namespace, "tj/lm", "--for=condition=Succeeded", "--timeout=60s")
    assert [name_of(pod) for pod in scene.pods(2)] == [agent.name for agent in agents]
    assert scene.event("Succeeded")["type"] == "Normal"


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

    second = replacement(scene, first)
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
    scene.start(replacement(scene, lost))
    assert "after step 9" in scene.event("RestartedFromZero")["message"]


def test_an_image_without_steadystep_fails_the_job_and_says_so(scene):
    scene.add_node("a", gpus=1)
    scene.apply(template=template())
    detail = 'exec: "steadystep-agent": executable file not found in $PATH'
    scene.end(scene.pods(1)[0], 128, reason="StartError", message=detail)
    assert "install steadystep in the image" in scene.status(phase="Failed")["message"]


def test_a_spec_that_only_the_operator_can_fault_fails_that_job_alone(scene):
    scene.add_node("a", gpus=1)
    scene.apply(
        "odd", learningRate={"schedule": "WarmupStableDecay", "peak": 1, "warmupFraction": 0.6, "decaySteps": 50}
    )
    scene.apply()
    assert "spec.learningRate.decaySteps" in scene.status("odd", phase="Failed", reason="InvalidSpec")["message"]
    scene.train(1)
