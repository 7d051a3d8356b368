"""An edit of a job takes effect, is shown as pending, or is refused. It is never accepted and ignored."""

import json

import pytest

from steadystep.contract import env
from steadystep.contract.messages import Exit
from steadystep_operator.api.crd import definition
from steadystep_operator.api.rules import IMMUTABLE
from support.apiserver import Refused, eventually
from support.documents import template
from support.operator_rig import ON_CLAIM, condition, variables_of
from support.scripted_agent import progress

# A new value for each field that can be edited.
AT_ONCE = {
    "replicas": 3,
    "minReplicas": 2,
    "backoffLimit": 9,
    "batch.maxMicroSize": 8,
    "placement.wakeAutoscaler": True,
}
AFTER_A_PAUSE = {
    "template": template(image="mended"),
    "batch.maxMicroSizeByProduct": {"T4": 4},
    "batch.balance": False,
    "stepTimeoutSeconds": 77,
    "checkpoint.everySteps": 5,
    "checkpoint.everyMinutes": 2,
    "checkpoint.keep": 7,
    "placement.within": "kubernetes.io/hostname",
}
EDITS = AT_ONCE | AFTER_A_PAUSE
CHANGING_THE_PHASE = {"suspend", "duration", "attempt", "ttlSecondsAfterFinished"}


def edit(scene, edits):
    spec = {}
    for path, value in edits.items():
        parent, _, name = path.rpartition(".")
        (spec.setdefault(parent, {}) if parent else spec)[name] = value
    scene.edit(**spec)
    return set(scene.status()["pendingEdits"])


def add_node(scene):
    scene.add_node("a", gpus=2, labels={"nvidia.com/gpu.product": "T4"})


def training_job(scene):
    add_node(scene)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM)
    (main,) = scene.train(1)
    main.say(progress=progress(40))
    scene.status(step=40)
    return main


def assert_all_in_force(scene, main):
    status = scene.status(pendingEdits=[], replicas=2, reason="InsufficientCapacity")
    assert "wants 3 replicas" in status["message"]
    assert status["internal"]["blueprint"]["within"] == "kubernetes.io/hostname"
    assert main.generations[-1].max_micro_batch_size == 8
    for pod in scene.pods(2):
        assert pod["spec"]["containers"][0]["image"] == "mended"
        settings = json.loads(variables_of(pod)[env.SETTINGS])
        assert settings["checkpoint"] == {"everySteps": 5, "everyMinutes": 2, "keep": 7}
        assert [settings[name] for name in ("deviceMicroBatchSize", "balance", "stepTimeoutSeconds")] == [4, False, 77]
    main.say(exit=Exit(code=1))
    assert "of 9 allowed" in scene.status(reason="BackOff")["message"]
    assert condition(scene.status(replicas=1), "Running")[0] == "False", "one is below the new minimum"


@pytest.mark.unit
def test_every_field_is_immutable_or_among_the_edits():
    def paths(schema, prefix=""):
        for name, field in schema["properties"].items():
            if prefix + name not in known:
                yield from paths(field, f"{prefix}{name}.") if "properties" in field else [prefix + name]

    known = {rule.field for rule in IMMUTABLE} | EDITS.keys() | CHANGING_THE_PHASE
    assert list(paths(definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])) == []


def test_before_the_start_all_take_effect(scene):
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM)
    scene.status(phase="Pending")
    assert edit(scene, EDITS | {"duration": {"steps": 200}}) == set()
    scene.status(totalSteps=200)
    placeholders = f"{scene.core}/pods?labelSelector=steadystep.dev/placeholder"
    eventually(lambda: scene.server.request("GET", placeholders)["items"], "wakeAutoscaler to take effect")
    add_node(scene)
    assert_all_in_force(scene, scene.train(2)[0])


def test_while_it_trains_or_is_resized_some_are_pending_until_a_pause(scene):
    main = training_job(scene)
    for path, value in AFTER_A_PAUSE.items():
        assert path in edit(scene, {path: value})
    assert edit(scene, AT_ONCE) == AFTER_A_PAUSE.keys()
    scene.status(phase="Resizing")
    assert edit(scene, {"checkpoint.keep": None}) == AFTER_A_PAUSE.keys() - {"checkpoint.keep"}, "it is undone"
    assert edit(scene, {"checkpoint.keep": 7}) == AFTER_A_PAUSE.keys()
    scene.train(2)
    assert main.generations[-1].max_micro_batch_size == 8
    assert "batch.maxMicroSize" in edit(scene, {"batch.maxMicroSize": None}), "workers keep the limit that they have"
    assert edit(scene, {"batch.maxMicroSize": 8}) == AFTER_A_PAUSE.keys()
    with pytest.raises(Refused, match="only on a job that has failed"):
        scene.edit(attempt=2)

    scene.edit(suspend=True)
    scene.status(phase="Suspended", pendingEdits=[])
    scene.edit(suspend=None)
    assert_all_in_force(scene, scene.train_anew(2)[0])


def test_in_a_pause_all_take_effect(scene):
    training_job(scene)
    scene.edit(suspend=True)
    scene.clear_leavers(1)
    assert edit(scene, EDITS | {"duration": {"steps": 200}}) == set()
    scene.status(phase="Suspended", totalSteps=200)
    scene.edit(suspend=False)
    assert_all_in_force(scene, scene.train_anew(2)[0])


@pytest.mark.parametrize("phase", ["Failed", "Succeeded"])
def test_in_a_finished_job_all_are_pending_until_it_runs_again(scene, phase):
    (scene.fail if phase == "Failed" else scene.succeed)(training_job(scene))
    assert edit(scene, EDITS | {"suspend": True, "ttlSecondsAfterFinished": 3600}) == {*EDITS, "suspend"}
    if phase == "Failed":
        assert edit(scene, {"duration": {"steps": 200}}) == {*EDITS, "suspend", "duration"}
        scene.edit(attempt=2)
    else:
        scene.edit(duration={"steps": 200})
    scene.status(phase="Suspended", totalSteps=200)
    scene.edit(suspend=None)
    assert_all_in_force(scene, scene.train_anew(2)[0])
