"""Jobs that go on after a failure, or for longer than they were to."""

import json

import pytest

from steadystep.contract import env
from steadystep.contract.messages import Exit, Progress
from support.apiserver import eventually
from support.documents import template
from support.operator_rig import ON_CLAIM, condition, name_of, variables_of
from support.scripted_agent import progress

STABLE = {"schedule": "WarmupStableDecay", "peak": 1, "decaySteps": 20}
FOLDER = {**ON_CLAIM, "path": "lm-1"}
LONGER = {"steps": 200}


@pytest.fixture(autouse=True)
def room(scene):
    scene.add_node("a", gpus=4)
    scene.add_claim()


def lengths(pods):
    return [json.loads(variables_of(pod)[env.SETTINGS])["experiment"]["steps"] for pod in pods]


def take_up(main, step, total=200):
    main.resume(step, progress=Progress(step=step, total_steps=total, samples=step * 100, world_size=1))


def test_a_retry_waits_for_the_survivors_and_has_all_of_its_retries_again(scene):
    scene.apply(replicas=2, checkpoint=FOLDER, backoffLimit=1)
    first, second = scene.train(2)
    _, survivor = scene.pods(2)
    assert scene.fail(first)["failures"] == 1
    scene.edit(attempt=2)
    status = scene.status(phase="Pending", reason="AwaitingRoom", failures=0)
    assert name_of(survivor) in status["message"] or first.name in status["message"]
    assert condition(status, "Failed") == ("False", "Pending")
    scene.pods(0)

    main, _ = scene.train_anew(2)
    assert main.generations[0].number > second.generations[-1].number, "or the output folder would fence it"
    main.say(exit=Exit(code=1, message="again"))
    assert scene.status(reason="BackOff", failures=1)["phase"] != "Failed"
    scene.event("Retried")


def test_a_retry_waits_for_a_job_that_has_taken_its_folder_meanwhile(scene):
    scene.apply(checkpoint=FOLDER)
    (pod,) = scene.pods(1)
    scene.fail(*scene.train(1))
    scene.end(pod, 2)
    scene.apply("other", checkpoint=FOLDER)
    (other,) = scene.pods(1, "other")
    scene.edit(attempt=2)
    assert "in use by the job other" in scene.status(phase="Pending", reason="OutputInUse")["message"]
    scene.delete("other")
    scene.vanish(other)
    assert len(scene.train_anew(1)) == 1


def test_a_running_job_checkpoints_at_once_and_goes_on_in_pods_of_the_new_length(scene):
    scene.apply(replicas=2, checkpoint=FOLDER, learningRate=STABLE, backoffLimit=0)
    before = scene.train(2)
    before[0].say(progress=progress(70, seconds_left=9))
    scene.status(step=70)
    scene.edit(duration=LONGER)
    scene.status(totalSteps=200, secondsLeft=None, acceptedDuration={"steps": 100}, pendingEdits=[])
    main, _ = scene.train_anew(2)
    assert all(agent.generations[-1].halt for agent in before)
    assert lengths(scene.pods(2)) == [200, 200]
    take_up(main, 70)
    status = scene.status(step=70, totalSteps=200, acceptedDuration=LONGER, failures=0)
    assert "ProgressLost" not in [one["type"] for one in status["conditions"]]
    assert scene.event("Extended")["message"] == "from steps 100 to steps 200"


def test_a_succeeded_job_runs_again_and_is_not_deleted_for_its_age(scene):
    scene.apply(checkpoint=FOLDER)
    scene.succeed(*scene.train(1))
    scene.edit(duration=LONGER, ttlSecondsAfterFinished=0)
    status = scene.status(phase="Pending", step=100, totalSteps=200)
    assert condition(status, "Succeeded") == ("False", "Pending")
    (main,) = scene.train_anew(1)
    assert lengths(scene.pods(1)) == [200]
    main.say(phase="finished", exit=Exit(code=0))
    eventually(lambda: not scene.server.serves(f"{scene.jobs}/lm"), "the job to be deleted, now that it is over")


def test_a_run_that_reaches_its_old_end_meanwhile_has_not_succeeded(scene):
    scene.apply(checkpoint=FOLDER, ttlSecondsAfterFinished=0)
    (main,) = scene.train(1)
    main.say(phase="finished", progress=progress(100))
    scene.status(step=100)
    scene.edit(duration=LONGER)
    scene.status()
    main.say(exit=Exit(code=0))
    scene.train_anew(1)
    assert lengths(scene.pods(1)) == [200]
    assert not scene.events("Succeeded")


def test_there_is_a_way_back_from_an_extension_that_the_workers_refuse(scene):
    scene.apply(checkpoint=FOLDER)
    scene.train(1)[0].say(progress=progress(40))
    scene.status(step=40)
    scene.edit(duration=LONGER)
    status = scene.fail(*scene.train_anew(1), "spec.duration: the script's scheduler would have given another rate")
    assert status["reason"] == "ExtensionRefused"
    assert status["message"].startswith("the run stays at a duration of steps 100: ")
    scene.edit(duration={"steps": 100})
    scene.status(phase="Failed", pendingEdits=["duration"])
    scene.edit(attempt=2)
    scene.train_anew(1)
    assert lengths(scene.pods(1)) == [100]
    scene.status(step=40, totalSteps=100, pendingEdits=[])


def test_under_recreate_the_pods_are_replaced_for_an_extension_and_for_a_retry(scene):
    def run():
        (pod,) = scene.pods(1)
        scene.set_containers(pod, {"trainer": {"running": {}}}, phase="Running", podIP="127.0.0.1")
        scene.status(phase="Running")
        return pod, variables_of(pod)["STEADYSTEP_TOTAL_STEPS"]

    spec = {"resizeStrategy": "Recreate", "learningRate": {"schedule": "Constant", "peak": 1}, "backoffLimit": 0}
    scene.apply(checkpoint=FOLDER, template=template(), **spec)
    run()
    scene.edit(batch={"maxMicroSize": 4})
    scene.status(pendingEdits=["batch.maxMicroSize"])
    scene.edit(duration=LONGER)
    scene.clear_leavers(1)
    pod, length = run()
    status = scene.status(pendingEdits=[], totalSteps=200, failures=0)
    assert (length, status["resizeCounts"]) == ("200", {"reconfigure": 1})

    scene.end(pod, 1)
    scene.status(phase="Failed")
    scene.edit(attempt=2)
    scene.replacement(pod)
    pod, _ = run()
    scene.end(pod, 0)
    scene.status(phase="Succeeded", acceptedDuration=LONGER)
    scene.edit(duration={"steps": 300})
    scene.replacement(pod)
    assert run()[1] == "300"
