"""A running operator follows `kubectl scale`, and picks up where it left off."""

import pytest

from steadystep.contract.messages import Notice
from support.apiserver import eventually
from support.documents import template
from support.operator_rig import ON_CLAIM, condition, name_of, uids, variables_of
from support.scripted_agent import progress


def test_growing_and_shrinking_keeps_the_pods_that_stay(scene):
    scene.add_node("a", gpus=2)
    scene.add_node("b", gpus=2)
    scene.apply(replicas=2)
    for agent in scene.train(2):
        agent.say(progress=progress(7))
    first = scene.pods(2)
    scene.status(step=7)

    scene.scale(4)
    scene.status(phase="Resizing", replicas=2)
    scene.train(4)
    grown = scene.pods(4)
    assert [scene.node_of(pod) for pod in grown] == ["a", "a", "b", "b"]
    assert variables_of(grown[3])["STEADYSTEP_WORLD_SIZE"] == "4"

    scene.scale(3)
    status = scene.status(phase="Running", replicas=3, worldSize=3, resizeCounts={"scale": 2}, failures=0)
    assert uids(scene.pods(3)) == [*uids(first), uids(grown)[2]]
    assert [(one["fromWorldSize"], one["toWorldSize"]) for one in status["resizes"]] == [(2, 4), (4, 3)]
    assert "from 2 to 4 workers after step 7" in scene.event("Resized")["message"]
    scale = scene.server.request("GET", f"{scene.jobs}/lm/scale")["status"]
    assert scale == {"replicas": 3, "selector": "steadystep.dev/job=lm"}


def test_a_pause_frees_everything_and_lets_an_edited_template_in(scene):
    scene.add_node("a", gpus=8)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM, template=template(image="lm:1"))
    (agent,) = scene.train(1)
    scene.edit(replicas=2, template=template(image="lm:2"))
    assert [pod["spec"]["containers"][0]["image"] for pod in scene.pods(2)] == ["lm:1", "lm:1"]

    agent.say(progress=progress(30), last_checkpoint=30)
    scene.scale(0)
    status = scene.status(phase="Suspended", replicas=0, step=30, lastCheckpoint=30)
    assert condition(status, "Suspended")[0] == "True"
    assert agent.generations[-1].halt
    scene.pods(0)

    scene.scale(1)
    assert scene.pods(1)[0]["spec"]["containers"][0]["image"] == "lm:2"


def test_suspend_pauses_and_keeps_the_replicas(scene):
    scene.add_node("a", gpus=8)
    scene.add_claim()
    scene.apply(replicas=2, suspend=True, checkpoint=ON_CLAIM)
    scene.status(phase="Suspended")
    assert scene.pods(0) == []

    scene.edit(suspend=False)
    main, _ = scene.train(2)
    main.say(progress=progress(30), last_checkpoint=30)
    scene.edit(suspend=True)
    scene.status(phase="Suspended", replicas=0, step=30, failures=0)
    assert main.generations[-1].halt
    scene.pods(0)

    scene.edit(suspend=False)
    scene.train(2)[0].resume(30, progress=progress(31), last_checkpoint=30)
    assert "ProgressLost" not in str(scene.status(step=31)["conditions"])


@pytest.mark.parametrize("pause", [{"replicas": 0}, {"suspend": True}])
def test_a_started_job_without_a_claim_is_not_paused(scene, pause):
    scene.add_node("a", gpus=8)
    scene.apply(replicas=2)
    scene.train(2)
    before = scene.pods(2)
    scene.edit(**pause)
    status = scene.status(phase="Running", reason="CannotPause", replicas=2)
    assert condition(status, "DurableOutput") == ("False", "NoClaim")
    assert uids(scene.pods(2)) == uids(before)


def test_progress_reaches_status_and_metrics_and_leaves_with_the_job(scene):
    scene.add_node("a", gpus=8)
    scene.apply(replicas=2)
    agents = scene.train(2)
    for agent in agents:
        agent.say(progress=progress(7), notices=(Notice(number=1, reason="BatchNorm", message="statistics differ"),))
    scene.status(step=7, totalSteps=100, learningRate=3e-4)
    assert scene.event("BatchNorm")["message"] == "statistics differ"
    labels = {"namespace": scene.namespace, "trainingjob": "lm"}
    figures = {name.removeprefix("steadystep_job_"): value for name, value in scene.operator.metrics(**labels).items()}
    assert figures.pop("waiting_seconds_total") >= 0
    assert figures == {
        "replicas": 2,
        "desired_replicas": 2,
        "world_size": 2,
        "step": 7,
        "total_steps": 100,
        "learning_rate": 3e-4,
        "loss": 2.5,
        "global_batch_size": 100,
        "micro_batch_size": 13,
        "accumulation_steps": 4,
        "samples_total": 700,
        "failures_total": 0,
        "non_finite_steps_total": 0,
        "schedule_drift": 0,
        "checkpoint_interval_seconds": 600,
    }
    assert scene.operator.metrics()["steadystep_operator_reconcile_duration_seconds_count"] > 0

    scene.server.request("DELETE", f"{scene.jobs}/lm")
    eventually(lambda: scene.namespace not in scene.operator.get("/metrics"), "the job's series to go")


def test_a_restart_of_the_operator_disturbs_nothing(scene):
    scene.add_node("a", gpus=8)
    scene.apply()
    scene.train(1)
    scene.scale(2)
    main, _ = scene.train(2)
    before, pods = scene.status(resizeCounts={"scale": 1}), scene.pods(2)

    scene.operator.kill()
    main.say(progress=progress(50))
    scene.operator.start()
    after = scene.status(step=50)
    for field in ("phase", "conditions", "resizes"):
        assert after[field] == before[field]
    assert after["internal"]["roster"] == before["internal"]["roster"]
    assert uids(scene.pods(2)) == uids(pods)
    resizes = scene.operator.metrics(namespace=scene.namespace, trainingjob="lm", cause="scale")
    assert resizes == {"steadystep_job_resizes_total": 1}

    scene.scale(1)
    assert scene.status(replicas=1, resizeCounts={"scale": 2})["phase"] == "Running"


def test_a_job_made_again_does_not_adopt_the_old_pods(scene):
    scene.add_node("a", gpus=8)
    scene.apply()
    (old,) = scene.pods(1)
    scene.server.request("DELETE", f"{scene.jobs}/lm")
    job = scene.apply()
    (new,) = (pod for pod in scene.pods(2) if name_of(pod) != name_of(old))
    (owner,) = new["metadata"]["ownerReferences"]
    assert (owner["uid"], owner["controller"]) == (job["metadata"]["uid"], True)
