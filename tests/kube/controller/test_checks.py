"""What the operator does about the findings of a job's checks."""

import pytest

from steadystep.contract.messages import Exit, Notice
from support.apiserver import eventually
from support.operator_rig import ON_CLAIM, condition, name_of, uids
from support.scripted_agent import progress

DIFFERS = "Worker 1 does not compute what worker 0 does: the data differs."


def turn_away(scene, pod):
    """Returns its node, once it has been removed."""
    node = scene.node_of(pod)
    scene.start(pod, differs=DIFFERS)
    scene.clear_leavers(1)
    return node


@pytest.mark.parametrize("strategy", ["InPlace", "Relaunch"])
def test_a_job_trains_on_without_a_joiner_that_differs_and_leaves_its_gpu_to_others(scene, strategy):
    scene.add_node("a", gpus=2)
    scene.add_claim()
    scene.apply(resizeStrategy=strategy, checkpoint=ON_CLAIM, backoffLimit=0)
    scene.train(1)
    scene.scale(2)
    member, joiner = scene.pods(2)
    turn_away(scene, joiner)
    before = scene.status(phase="Running", replicas=1, reason="JoinerTurnedAway", failures=0)
    assert f"pod {name_of(joiner)} on node a: {DIFFERS}" in before["message"]
    assert DIFFERS in scene.event("JoinerTurnedAway")["message"]

    scene.operator.kill()
    scene.operator.start()
    scene.apply("other")
    scene.train(1, "other")
    assert scene.status(phase="Running", reason="JoinerTurnedAway")["message"] == before["message"]
    assert (uids(scene.pods(1)), len(scene.events("JoinerTurnedAway"))) == (uids([member]), 1)


@pytest.mark.parametrize("occasion", ["an edit", "the time"])
def test_the_next_try_goes_to_another_node(scene, occasion):
    scene.add_node("a", gpus=2)
    scene.apply()
    scene.train(1)
    scene.scale(2)
    assert turn_away(scene, scene.pods(2)[1]) == "a"
    scene.status(phase="Running", reason="JoinerTurnedAway")
    scene.add_node("b", gpus=1)
    eventually(lambda: scene.operator.metrics()["steadystep_cluster_gpus_free"] == 2, "the new node to be seen")
    if occasion == "an edit":
        scene.edit(backoffLimit=5)
    else:
        scene.server.request(
            "PATCH", f"{scene.jobs}/lm/status", {"status": {"internal": {"turnedAway": {"retryAt": 1}}}}
        )
    assert scene.node_of(scene.pods(2)[1]) == "b"
    scene.train(2)
    assert "turnedAway" not in scene.status(reason=None)["internal"]


def test_a_job_that_cannot_reach_its_minimum_without_such_a_joiner_fails(scene):
    scene.add_node("a", gpus=2)
    scene.apply(replicas=2, minReplicas=2, backoffLimit=1)
    first, second = scene.pods(2)
    scene.start(first)
    turn_away(scene, second)
    scene.start(scene.replacement(second, 2), differs=DIFFERS)
    scene.status(phase="Failed", reason="BackoffLimitExceeded", message=DIFFERS, failures=2)


def test_a_job_leaves_a_node_that_was_outvoted_twice_and_another_job_may_use_it(scene):
    scene.add_node("a", gpus=2)
    scene.add_node("b", gpus=1)
    scene.apply(replicas=3)
    agents, pods = scene.train(3), scene.pods(3)
    odd = next(agent for agent, pod in zip(agents, pods, strict=True) if scene.node_of(pod) == "b")
    odd.say(outvoted=2)
    scene.clear_leavers(1)
    assert odd.report.phase == "left"
    status = scene.status(phase="Running", replicas=2, reason="InsufficientCapacity", failures=0)
    assert "1 node that this job has found faulty" in status["message"]
    assert condition(status, "FaultyNode") == ("True", "FaultyNode")
    assert "on node b" in scene.event("FaultyNode")["message"]

    scene.operator.kill()
    scene.operator.start()
    scene.add_node("c", gpus=1)
    assert scene.node_of(scene.pods(3)[-1]) == "c"
    scene.train(3)
    assert scene.status(reason=None)["resizes"][0]["cause"] == "move"
    scene.apply("other")
    assert scene.node_of(scene.pods(1, "other")[0]) == "b"


@pytest.mark.parametrize("checkpoint", [ON_CLAIM, {}], ids=["by a checkpoint", "from pod to pod"])
def test_a_job_stays_on_its_only_node_until_there_is_another(scene, checkpoint):
    scene.add_node("a", gpus=3)
    scene.add_claim()
    scene.apply(replicas=3, minReplicas=3, checkpoint=checkpoint)
    agents, pods = scene.train(3), scene.pods(3)
    agents[2].say(outvoted=2)
    scene.event("FaultyNode")
    scene.status(phase="Running", replicas=3, reason=None)
    assert uids(scene.pods(3)) == uids(pods)

    def has_moved():
        nodes = [scene.node_of(pod) for pod in scene.pods(3) if scene.start(pod)]
        return nodes == ["b"] * 3

    scene.add_node("b", gpus=3)
    eventually(has_moved, "all pods to be on the other node")
    scene.status(phase="Running", replicas=3, failures=0)
    assert any(generation.halt for generation in agents[0].generations) == bool(checkpoint)


def test_an_overdue_worker_is_shown_and_its_end_is_a_kill_like_any_other(scene):
    scene.add_node("a", gpus=2)
    scene.apply(replicas=2, backoffLimit=0)
    _, stuck = scene.train(2)
    where = "Worker 1 is 61 s into step 8, in load (train.py:12)."
    stuck.say(overdue=where, notices=(Notice(number=1, reason="StepOverdue", message=where),))
    scene.status(phase="Running", reason="StepOverdue", message=f"pod {stuck.name}: {where}")

    stuck.say(exit=Exit(code=-9, message=where))
    scene.clear_leavers(1)
    scene.train(2)
    assert [one["message"] for one in scene.status(reason=None, failures=0)["warnings"]] == [where]
    assert [one["message"] for one in scene.events("StepOverdue")] == [where]


def test_skipped_steps_and_a_resume_that_differs_outlast_the_pods_and_the_operator(scene):
    scene.add_node("a", gpus=1)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM)
    (agent,) = scene.train(1)
    agent.say(progress=progress(9, non_finite_steps=2), resume_differs="the loss differs")
    scene.status(nonFiniteSteps=2)
    scene.scale(0)
    scene.clear_leavers(1)
    scene.operator.kill()
    scene.operator.start()
    assert condition(scene.status(phase="Suspended"), "ResumeDiffers") == ("True", "ResumeDiffers")
    metrics = scene.operator.metrics(namespace=scene.namespace, trainingjob="lm")
    assert metrics["steadystep_job_non_finite_steps_total"] == 2
