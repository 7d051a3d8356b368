"""What status says of a job that runs, and is not well."""

import pytest

from steadystep.contract.messages import PROTOCOL_VERSION, Notice
from support.apiserver import eventually
from support.operator_rig import ON_CLAIM, condition
from support.scripted_agent import progress


def test_a_storage_problem_is_a_condition_for_as_long_as_it_lasts(scene):
    scene.add_node("a", gpus=2)
    scene.add_claim()
    scene.apply(replicas=2, checkpoint=ON_CLAIM)
    main, _ = scene.train(2)
    full = Notice(number=1, reason="CheckpointFailed", message="No space left on device")
    main.say(storage_problem=full, notices=(full,))
    status = scene.status(phase="Running", reason="CheckpointFailed", message="No space left on device")
    assert condition(status, "StorageHealthy") == ("False", "CheckpointFailed")

    main.say(storage_problem=None)
    assert condition(scene.status(reason=None), "StorageHealthy")[0] == "True"
    assert scene.event("StorageRecovered")["type"] == "Normal"
    assert len(scene.events("CheckpointFailed")) == 1


def test_a_job_without_progress_says_so_and_long_steps_are_tolerated(scene):
    def let_time_pass(seconds, **spec):
        pace = scene.status()["internal"]["pace"]
        status = {"internal": {"pace": {"since": pace["since"] - seconds}}}
        scene.server.request("PATCH", f"{scene.jobs}/lm/status", {"status": status})
        scene.edit(**spec)  # an observedGeneration shows that the operator has looked since

    scene.add_node("a", gpus=1)
    scene.apply()
    (agent,) = scene.train(1)
    agent.say(progress=progress(7))
    scene.status(step=7)
    let_time_pass(1000, backoffLimit=1)
    assert "after step 7" in scene.status(phase="Running", reason="NoProgress")["message"]
    assert eventually(lambda: scene.events("NoProgress"), "an event")[0]["type"] == "Warning"

    agent.say(progress=progress(8))
    scene.status(step=8, reason=None)
    let_time_pass(3000, backoffLimit=2)
    assert "reason" not in scene.status()
    let_time_pass(3000, backoffLimit=3)
    assert scene.status(reason="NoProgress")["failures"] == 0


def test_the_checkpoint_interval_that_is_exported_is_the_one_in_force(scene):
    def interval():
        metrics = scene.operator.metrics(namespace=scene.namespace, trainingjob="lm")
        return metrics["steadystep_job_checkpoint_interval_steps"]

    scene.add_node("a", gpus=1)
    scene.add_claim()
    scene.apply(checkpoint={**ON_CLAIM, "everySteps": 50})
    scene.train(1)
    scene.edit(checkpoint={"everySteps": 5})
    scene.status(phase="Running")
    assert interval() == 50
    scene.scale(0)
    eventually(lambda: interval() == 5, "the edit to take effect")


@pytest.mark.parametrize("unknown", [{}, {"store_port": 0}], ids=["readable", "unreadable"])
def test_an_agent_of_a_later_protocol_is_named(scene, unknown):
    scene.add_node("a", gpus=1)
    scene.apply()
    (agent,) = scene.train(1)
    agent.say(protocol=PROTOCOL_VERSION + 1, **unknown)
    message = scene.status(reason="AgentTooNew")["message"]
    assert agent.name in message
    assert f"protocol {PROTOCOL_VERSION + 1}" in message


def test_the_status_of_a_job_that_only_waits_has_a_heartbeat(bare_scene, start_operator):
    start_operator(statusHeartbeat=1)
    bare_scene.apply()
    first = bare_scene.status(reason="InsufficientCapacity")["heartbeatTime"]
    assert eventually(lambda: (later := bare_scene.status()["heartbeatTime"]) != first and later, "another") > first
