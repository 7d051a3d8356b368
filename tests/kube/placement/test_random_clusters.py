"""Random templates on random clusters. The judge of what could have been placed is the scheduler, with plain pods."""

import random
import time

import pytest

from support.apiserver import Refused, eventually
from support.documents import HOST, ZONE, apart, template
from support.operator_rig import name_of

pytestmark = pytest.mark.usefixtures("controllers")

JOB, PROBE = "steadystep.dev/job", "steadystep.dev/probe"
WAITS = ("InsufficientCapacity", "Unschedulable", "Preempted")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.option.clusters))


def any_pod_spec(draw, job):
    """What a template may add, as the pod's fields and its container's."""
    pod, container = {}, {}
    spread = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    rules = [
        {"tolerations": [{"key": "reserved", "operator": "Exists"}]},
        {"nodeSelector": {ZONE: draw.choice("12")}},
        apart(draw.choice([HOST, HOST, ZONE]), job),
        {"topologySpreadConstraints": [{**spread, "labelSelector": {"matchLabels": {JOB: job}}}]},
        {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": f"zone-{draw.choice('12')}"}}]},
    ]
    for rule in draw.sample(rules, draw.randint(1, 2)):
        pod |= rule
    if draw.random() < 0.3:
        container["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return pod, container


def all_pods(scene):
    return scene.server.request("GET", f"{scene.core}/pods")["items"]


def settle(scene, names):
    """Plays the kubelets until every job trains or waits for good, and has done so for a second."""
    last, since = None, time.monotonic()

    def is_settled():
        nonlocal last, since
        pods = all_pods(scene)
        for pod in pods:
            if "deletionTimestamp" in pod["metadata"]:
                scene.vanish(pod)
            elif "nodeName" in pod["spec"] and PROBE not in pod["metadata"]["labels"]:
                scene.start(pod)
        statuses = {name: scene.status(name) for name in names}
        now = (
            [(one["phase"], one.get("reason"), one["replicas"]) for one in statuses.values()],
            list(map(name_of, pods)),
        )
        last, since = now, since if now == last else time.monotonic()
        is_still = all(one["phase"] != "Resizing" and one.get("reason") in (None, *WAITS) for one in statuses.values())
        is_whole = len(pods) == sum(one["replicas"] for one in statuses.values())
        return is_still and is_whole and time.monotonic() > since + 1 and statuses

    return eventually(is_settled, lambda: f"the jobs to settle, from {last}", seconds=120)


def scheduler_takes(scene, job, count, pod, container):
    def answers():
        own = [one for one in all_pods(scene) if name_of(one).startswith("plain")]
        return all(one["status"].get("conditions") for one in own) and own

    trainer = {"name": "main", "image": "any", "resources": {"limits": {"nvidia.com/gpu": 1}}, **container}
    spec = {**pod, "containers": [trainer], "priorityClassName": None}
    try:
        for number in range(count):
            metadata = {"name": f"plain-{number}", "labels": {JOB: job}}
            scene.server.request("POST", f"{scene.core}/pods", {"metadata": metadata, "spec": spec})
        return all("nodeName" in one["spec"] for one in eventually(answers, "the scheduler's answers"))
    except Refused:
        return False
    finally:
        for number in range(count):
            scene.vanish({"metadata": {"name": f"plain-{number}"}})


def test_each_job_starts_or_is_rightly_refused_and_none_loses_a_pod_in_vain(scene, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 3) for _ in range(draw.randint(2, 4))]
    for number, gpus in enumerate(sizes):
        taints = [{"key": "reserved", "effect": "NoSchedule"}] if number and draw.random() < 0.3 else []
        scene.add_node(f"n{number}", gpus, {ZONE: draw.choice("12")}, taints=taints)
    for zone in "12":
        scene.add_claim(f"zone-{zone}", on={ZONE: zone})
    scene.add_priority_class("urgent", 100)
    if draw.random() < 0.3:
        scene.add_quota({"requests.nvidia.com/gpu": str(draw.randint(2, sum(sizes)))})
    scene.apply("victim", replicas=draw.randint(1, sum(sizes)))
    before = settle(scene, ["victim"])["victim"]["replicas"]

    jobs = {name: (draw.randint(1, 3), *any_pod_spec(draw, name)) for name in ("one", "other")}
    for name, (minimum, pod, container) in jobs.items():
        pod |= {"priorityClassName": "urgent"} if draw.random() < 0.7 else {}
        scene.apply(
            name, replicas=minimum + draw.randint(0, 1), minReplicas=minimum, template=template(pod, **container)
        )
    statuses = settle(scene, ["victim", *jobs])

    made = scene.pods_ever()
    assert len(made) <= before + 2 * sum(minimum + 1 + len(sizes) for minimum, _, _ in jobs.values()) + 4
    lost = [pod for pod in made if name_of(pod).startswith("victim") and "deletionTimestamp" in pod["metadata"]]
    assert len(lost) <= sum(statuses[name]["replicas"] for name in jobs), statuses
    for name in ("victim", *jobs):
        scene.delete(name)  # their pods stay, and nothing moves any more
    for name, (minimum, pod, container) in jobs.items():
        status = statuses[name]
        if status["phase"] == "Running":
            assert status["replicas"] >= minimum
        else:
            assert (status["phase"], status["replicas"], status["reason"] in WAITS) == ("Pending", 0, True)
            assert not scheduler_takes(scene, name, minimum, pod, container), status["message"]
