"""Evictions, as the real disruption controller and the API server allow them."""

import time

import pytest

from steadystep_operator.api.model import timestamp
from support.apiserver import Refused, eventually
from support.operator_rig import name_of, uids

pytestmark = pytest.mark.usefixtures("controllers")


def may_evict(scene, pod):
    """Once the disruption controller has caught up with the budget, and with the pods."""
    (budget,) = scene.server.request("GET", f"/apis/policy/v1/namespaces/{scene.namespace}/poddisruptionbudgets")[
        "items"
    ]
    if budget["status"].get("observedGeneration") != budget["metadata"]["generation"]:
        return None
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    try:
        scene.server.request("POST", f"{scene.core}/pods/{name_of(pod)}/eviction?dryRun=All", eviction)
    except Refused as refusal:
        assert refusal.status == 429  # noqa: PT017
        return False
    return True


def await_eviction(scene, pod, allowed):
    eventually(lambda: may_evict(scene, pod) is allowed, f"an eviction to be {'allowed' if allowed else 'refused'}")


def cordon(scene, node):
    scene.server.request("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": True}})


def test_a_job_gives_up_a_pod_only_above_its_minimum_and_a_joiner_does_not_count(scene):
    scene.add_node("a", 3)
    scene.apply(replicas=2, minReplicas=2)
    scene.train(2)
    scene.scale(3)
    first, _, joiner = scene.pods(3)
    scene.set_containers(joiner, {}, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
    await_eviction(scene, first, False)
    assert may_evict(scene, joiner)
    scene.train(3)
    await_eviction(scene, first, True)
    assert first["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"


@pytest.mark.parametrize("size", [1, 2])
def test_at_its_minimum_the_replacement_trains_before_the_pod_goes(scene, size):
    for node in "abc":
        scene.add_node(node, 1)
    scene.apply(replicas=size, minReplicas=size, backoffLimit=0)
    agents = scene.train(size)
    drained, *staying = scene.pods(size)
    cordon(scene, scene.node_of(drained))

    spare = scene.pods(size + 1)[-1]
    await_eviction(scene, drained, False)
    assert name_of(drained) in scene.event("Moving")["message"]
    scene.start(spare)
    assert uids(scene.pods(size)) == uids([*staying, spare])
    assert scene.status(phase="Running", replicas=size, failures=0)["resizeCounts"].keys() == {"move"}
    heard = [generation for agent in agents for generation in agent.generations]
    assert all(len(one.seats) >= size and not one.halt and one.hold_after is None for one in heard)


@pytest.mark.parametrize("lacking", ["room", "quota"])
def test_with_no_room_for_a_replacement_the_drain_goes_ahead(scene, lacking):
    scene.add_node("a", 1)
    scene.apply()
    scene.train(1)
    if lacking == "quota":
        scene.add_quota({"requests.nvidia.com/gpu": "1"})
        scene.add_node("b", 1)
    await_eviction(scene, (pod := scene.pods(1)[0]), False)
    cordon(scene, "a")
    await_eviction(scene, pod, True)
    assert len(scene.pods_ever()) == 1


def test_a_replacement_that_never_starts_holds_the_drain_up_for_five_minutes(scene):
    scene.add_node("a", 1)
    scene.apply()
    scene.train(1)
    scene.add_node("b", 1)
    cordon(scene, "a")
    drained, _ = scene.pods(2)
    await_eviction(scene, drained, False)
    long_ago = {"internal": {"drainingSince": time.time() - 301}}
    scene.server.request("PATCH", f"{scene.jobs}/lm/status", {"status": long_ago})
    await_eviction(scene, drained, True)


def test_a_pod_that_is_deleted_as_it_starts_gets_two_seconds_even_if_its_job_is_gone(scene):
    def grace(pod):
        return scene.server.request("GET", f"{scene.core}/pods/{name_of(pod)}")["metadata"][
            "deletionGracePeriodSeconds"
        ]

    scene.add_node("a", 2)
    scene.apply(replicas=2)
    old, new = scene.pods(2)
    for pod, age in ((old, 60), (new, -1)):
        scene.set_containers(
            pod, {"trainer": {"running": {"startedAt": timestamp(time.time() - age)}}}, phase="Running"
        )
    scene.delete("lm")
    for pod in (old, new):
        scene.server.request("DELETE", f"{scene.core}/pods/{name_of(pod)}")
    eventually(lambda: grace(new) == 2, "a short grace period")
    assert grace(old) == 120
