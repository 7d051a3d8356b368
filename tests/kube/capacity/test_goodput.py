"""What workers report of their speed, their noise and their schedule, and what the operator makes of it."""

import json

import pytest

from steadystep.contract.goodput.steptime import ExchangeTime, StepTimeModel
from support.command_line import steadystep
from support.scripted_agent import progress

SCALES_WELL = StepTimeModel(pass_seconds=0, sample_seconds=0.01)
SLOW = ExchangeTime(seconds=2, seconds_per_worker=1)
SCALES_BADLY = StepTimeModel(pass_seconds=0, sample_seconds=0.01, within_node=SLOW, across_nodes=SLOW)


def report(agent, model, **figures):
    agent.say(progress=progress(10, step_time=model, work_left=1e5, **figures))


def test_gpus_go_to_the_job_that_they_speed_up(scene):
    scene.add_node("a", 6)
    scene.apply("well", replicas=3)
    scene.apply("badly", replicas=3)
    well, badly = scene.train(3, "well"), scene.train(3, "badly")
    for name in ("well", "badly"):
        scene.scale(6, name)
        assert "wants 6 replicas, has 3" in scene.status(name, phase="Running")["message"]

    report(well[0], SCALES_WELL)
    report(badly[0], SCALES_BADLY)
    scene.status("badly", replicas=1)
    scene.clear_leavers(2)
    scene.train(5, "well")


def test_the_figures_reach_status_and_metrics_and_inform_plan(scene, tmp_path):
    scene.add_node("a", 2)
    scene.apply(replicas=2, batch={"globalSize": 100, "adaptive": {"maxGlobalSize": 400}})
    main, _ = scene.train(2)
    main.say(drift="the scheduler advances 4 times a step")
    report(main, SCALES_WELL, noise_scale=250.0, seconds_left=50000, global_batch_size=200)

    status = scene.status(noiseScale=250, secondsLeft=50000, globalBatchSize=200)
    (drift,) = (one for one in status["conditions"] if one["type"] == "ScheduleDrift")
    assert (drift["status"], drift["message"]) == ("True", "the scheduler advances 4 times a step")
    metrics = scene.operator.metrics(namespace=scene.namespace, trainingjob="lm")
    names = ("noise_scale", "remaining_seconds", "global_batch_size", "schedule_drift")
    assert [metrics[f"steadystep_job_{name}"] for name in names] == [250, 50000, 200, 1]

    (tmp_path / "job.json").write_text(json.dumps(scene.server.request("GET", f"{scene.jobs}/lm")))
    forecasts = json.loads(steadystep("plan", tmp_path / "job.json", "--replicas=4", "-o", "json").out)["forecasts"]
    left = {one["replicas"]: one["secondsLeftOnOneNode"] for one in forecasts}
    assert left == pytest.approx({2: 1e5 * 50 * 0.01, 4: 1e5 * 25 * 0.01})
    assert "4 replicas     6:56:40" in steadystep("plan", tmp_path / "job.json", "--replicas=4").out
