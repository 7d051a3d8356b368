"""A status outlives the release that wrote it."""

import json
from pathlib import Path

import pytest

from steadystep_operator.kube.objects.jobs import INTERNAL_VERSION, InternalStatus
from support.operator_rig import uids

STORED = Path(__file__).with_name("stored")


def leaves(value, path=()):
    if isinstance(value, dict):
        return {where: leaf for key, item in value.items() for where, leaf in leaves(item, (*path, key)).items()}
    return {path: value}


@pytest.mark.unit
def test_nothing_is_lost_of_what_an_earlier_release_of_this_version_stored():
    written = json.loads((STORED / f"internal-{INTERNAL_VERSION}.json").read_text())
    assert leaves(written).items() <= leaves(InternalStatus.read(written).saved()).items()


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"internal": {"version": 99}}, "status.internal.version"),
        ({"internal": {"nextSerial": "many"}}, "status.internal.nextSerial"),
        ({"stepTime": {"version": 99, "passSeconds": 1, "sampleSeconds": 1}}, "status.stepTime.version"),
    ],
)
def test_a_status_that_cannot_be_read_is_named_and_left_as_it_is(scene, change, field):
    path = f"{scene.jobs}/lm/status"
    scene.add_node("a", gpus=2)
    scene.apply()
    scene.train(1)
    pods, before = scene.pods(1), scene.status()
    changed = scene.server.request("PATCH", path, {"status": change})["status"]

    status = scene.status(phase="Running", reason="UnreadableStatus")
    assert field in status["message"]
    assert status == {**changed, "reason": "UnreadableStatus", "message": status["message"]}
    assert scene.event("UnreadableStatus")["type"] == "Warning"

    scene.server.request("PATCH", path, {"status": {name: before.get(name) for name in change}})
    scene.status(phase="Running", reason=None)
    assert uids(scene.pods(1)) == uids(pods)
