"""An operator whose API server fails it, or which is killed between two requests."""

import itertools

from steadystep_operator.kube.options import OperatorOptions
from support.apiserver import eventually
from support.fault_proxy import Fault
from support.operator_rig import condition, name_of, uids
from support.scripted_agent import progress

WATCHES = 8  # jobs, pods, nodes, quotas, priority classes, and the three kinds of DRA


def is_pod_creation(call):
    return call.method == "POST" and call.path.partition("?")[0].endswith("/pods")


def is_list_of_jobs(call):
    return call.client == "steadystep-operator" and "/trainingjobs?limit=" in call.path


def all_pods(scene):
    return scene.server.request("GET", f"{scene.core}/pods")["items"]


def test_errors_and_lost_answers_double_no_pod_and_retry_after_is_obeyed(bare_scene, start_operator, proxy):
    scene = bare_scene
    starting = iter([Fault(503), Fault(429, retry_after=1)])
    proxy.fault = lambda _: next(starting, None)
    operator = start_operator(via=proxy)

    creations = iter([Fault(429, retry_after=2), Fault(504, goes_through=True), None, Fault(500, goes_through=True)])
    writes = itertools.cycle([Fault(500), Fault(504, goes_through=True), None])
    proxy.fault = lambda call: (
        next(creations, None) if is_pod_creation(call) else next(writes) if call.method == "PUT" else None
    )
    scene.add_node("a", gpus=8)
    scene.apply(replicas=3, backoffLimit=0)
    scene.train(3)
    assert len(all_pods(scene)) == 3
    throttled, again, *_ = filter(is_pod_creation, proxy.calls)
    assert again.time - throttled.time >= 2
    assert operator.metrics(activity="reconcile")["steadystep_operator_errors_total"] > 0


def test_a_server_error_for_every_new_pod_is_reported_and_holds_up_nothing_else(bare_scene, start_operator, proxy):
    scene = bare_scene
    operator = start_operator(via=proxy)
    scene.add_node("a", gpus=8)
    scene.apply()
    (main,) = scene.train(1)
    proxy.fault = lambda call: Fault(500) if is_pod_creation(call) else None
    scene.scale(2)
    scene.status(reason="PodRefused", message="injected fault")
    main.say(progress=progress(5))
    scene.status(step=5)
    assert operator.metrics(activity="reconcile")["steadystep_operator_errors_total"] == 0

    proxy.fault = lambda _: None
    scene.train(2)


def test_a_restart_from_zero_is_reported_though_the_first_write_of_it_fails(bare_scene, start_operator, proxy):
    scene = bare_scene
    start_operator(via=proxy)
    scene.add_node("a", gpus=8)
    scene.apply()
    scene.train(1)[0].say(progress=progress(9))
    scene.status(step=9)

    faults = [Fault(500)]
    proxy.fault = lambda call: faults.pop() if faults and b"ProgressLost" in call.body else None
    (lost,) = scene.pods(1)
    scene.vanish(lost)
    scene.replacement(lost)
    scene.train(1)[0].resume(0)
    assert condition(scene.status(step=0), "ProgressLost") == ("True", "RestartedFromZero")
    assert "after step 9" in scene.event("RestartedFromZero")["message"]
    assert not faults


def test_watches_that_expire_or_fail_start_again(bare_scene, start_operator, proxy):
    scene = bare_scene
    operator = start_operator(via=proxy)
    scene.add_node("a", gpus=8)
    for code in (410, 500):
        eventually(lambda: proxy.open_watches == WATCHES, "every watch")
        proxy.end_watches(code)
        scene.apply(f"after-{code}")
        scene.train(1, f"after-{code}")
    eventually(lambda: proxy.open_watches == WATCHES, "every watch")
    assert operator.terminate() == 0


def test_a_new_job_is_picked_up_while_the_watches_stay_open_and_silent(bare_scene, start_operator, proxy):
    scene = bare_scene
    scene.add_node("a", gpus=8)
    assert OperatorOptions().relist_seconds <= 60  # so within two minutes, even if a list has just been missed
    start_operator("--relist-seconds=1", via=proxy)
    eventually(lambda: proxy.open_watches == WATCHES, "every watch")
    eventually(lambda: sum(map(is_list_of_jobs, proxy.calls)) >= 2, "the list that follows the watches' start")
    proxy.silent_watches = True
    scene.apply()
    assert len(eventually(lambda: all_pods(scene), "a pod")) == 1


def test_killed_in_the_middle_of_a_resize_it_doubles_and_restarts_no_pod(bare_scene, start_operator, proxy):
    scene = bare_scene
    operator = start_operator(via=proxy)
    scene.add_node("a", gpus=8)
    scene.apply(backoffLimit=0)
    (main,) = scene.train(1)

    proxy.fault = lambda call: Fault(goes_through=True) if is_pod_creation(call) else None
    scene.scale(3)
    made = scene.pods(2)
    operator.kill()
    proxy.fault = lambda _: None
    operator.start()
    pods = scene.pods(3)
    assert uids(pods[:2]) == uids(made)

    # The roster is saved, and the operator dies before it can tell anyone.
    scene.status(phase="Resizing")
    scene.start(pods[1])
    eventually(lambda: scene.agents[name_of(pods[1])].connected, "the operator to find the first joiner")
    proxy.fault = lambda call: (
        Fault(goes_through=True) if call.method == "PUT" and b'"number": 2' in call.body else None
    )
    scene.start(pods[2])
    eventually(lambda: scene.status()["internal"]["roster"]["number"] == 2, "the roster to be saved")
    operator.kill()
    assert len(main.generations) == 1
    proxy.fault = lambda _: None
    operator.start()
    scene.train(3)
    assert [generation.number for generation in main.generations] == [1, 2]
    assert sorted(uids(all_pods(scene))) == sorted(uids(pods))
