"""Two replicas that share a Lease."""

import signal

import pytest

from support.apiserver import eventually
from support.fault_proxy import Fault
from support.operator_rig import uids

LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"


def lease(scene):
    return scene.server.request("GET", f"{LEASES}/steadystep")


@pytest.fixture
def flag(control_plane):
    """The chart's own Lease, which no earlier test holds."""
    control_plane.request("DELETE", LEASES)
    return "--lease=default/steadystep"


def test_a_standby_does_nothing_until_the_leader_hands_over(bare_scene, start_operator, proxy, flag):
    scene = bare_scene
    leader = start_operator(flag)
    eventually(lambda: leader.leading, "a leader")
    standby = start_operator(flag, via=proxy)
    scene.add_node("a", gpus=8)
    scene.apply(replicas=2)
    scene.train(2)
    pods, holder = scene.pods(2), lease(scene)["spec"]["holderIdentity"]
    assert standby.get("/healthz") == standby.get("/readyz") == "ok\n"
    assert not standby.leading
    assert scene.namespace in leader.get("/metrics")
    assert scene.namespace not in standby.get("/metrics")
    assert {call.method for call in proxy.calls} == {"GET"}

    standby.send_signal(signal.SIGSTOP)
    assert leader.terminate() == 0
    assert holder
    assert not lease(scene)["spec"].get("holderIdentity")  # so nobody has to wait for it to expire
    standby.send_signal(signal.SIGCONT)
    scene.scale(3)
    scene.train(3)
    assert standby.leading
    assert uids(scene.pods(3)[:2]) == uids(pods)


def test_a_leader_that_is_cut_off_lets_go_before_another_acts_and_can_lead_again(
    bare_scene, start_operator, proxy, flag
):
    scene = bare_scene
    first = start_operator(flag, via=proxy, lease=4)
    scene.add_node("a", gpus=8)
    scene.apply()
    (agent,) = scene.train(1)
    second = start_operator(flag)
    holder = lease(scene)["spec"]["holderIdentity"]

    proxy.fault = lambda _: Fault()
    eventually(lambda: not agent.connected, "the leader to hang up")
    assert lease(scene)["spec"]["holderIdentity"] == holder
    eventually(lambda: not first.leading, "the leader's gauge to fall")
    scene.scale(2)
    assert scene.train(2)[0] is agent
    assert second.leading
    assert first.get("/readyz")

    proxy.fault = lambda _: None
    assert second.terminate() == 0
    scene.scale(1)
    assert scene.train(1) == [agent]
    assert first.leading


def test_a_roster_that_rests_on_an_old_status_is_never_announced(bare_scene, start_operator, proxy):
    scene = bare_scene
    start_operator(via=proxy)
    scene.add_node("a", gpus=8)
    scene.apply(replicas=2)
    main, other = scene.train(2)
    roster = scene.status()["internal"]["roster"]

    def another_leader_writes_first(call):
        if call.method == "PUT":
            proxy.fault = lambda _: None
            status = {"internal": {"roster": {**roster, "number": 7}}}
            scene.server.request("PATCH", f"{scene.jobs}/lm/status", {"status": status})

    proxy.fault = another_leader_writes_first
    other.say(phase="left")
    eventually(lambda: main.generations[-1].number > 7, "a generation after the other leader's")
    assert roster["number"] + 1 not in [generation.number for generation in main.generations]
