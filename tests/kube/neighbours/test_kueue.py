"""Jobs with a queue's label. The tests play Kueue's controller."""

import pytest

from kube.neighbours import kueue_stand_in as kueue
from kube.neighbours.kueue_stand_in import QUEUE, conditions_of, size_of
from steadystep.contract.messages import Exit
from support.apiserver import eventually
from support.documents import template
from support.operator_rig import ON_CLAIM, uids

API = f"/apis/{kueue.GROUP}/v1beta2"


class Queue:
    def __init__(self, scene):
        self._server, self._path = scene.server, f"{API}/namespaces/{scene.namespace}/workloads"

    def workloads(self, count):
        """Waits for so many. The gang is first."""

        def listed():
            items = self._server.request("GET", self._path)["items"]
            return len(items) == count and [sorted(items, key=lambda one: "-min" not in one["metadata"]["name"])]

        return eventually(listed, f"{count} Workloads")[0]

    def admit(self, workload, **details):
        self._write(workload, kueue.admission(self.newest(workload), **details))

    def evict(self, workload, reason="Preempted"):
        self._write(workload, kueue.eviction(self.newest(workload), reason))

    def newest(self, workload):
        return self._server.request("GET", f"{self._path}/{workload['metadata']['name']}")

    def await_conditions(self, workload, **expected):
        eventually(lambda: conditions_of(self.newest(workload)).items() >= expected.items(), f"{expected}")
        return self.newest(workload)

    def _write(self, workload, patch):
        self._server.request("PATCH", f"{self._path}/{workload['metadata']['name']}/status", patch)


def test_without_kueue_the_label_is_named(scene):
    scene.add_node("a", 1)
    scene.apply(labels=QUEUE)
    assert "this cluster has no kueue.x-k8s.io/v1beta2" in scene.status(reason="KueueUnusable")["message"]
    scene.server.request("PATCH", f"{scene.jobs}/lm", {"metadata": {"labels": None}})
    scene.train(1)


@pytest.fixture(scope="module")
def installed(control_plane):
    """While the operator runs."""
    control_plane.kubectl("apply", "-f-", stdin=kueue.definitions())
    eventually(
        lambda: all(control_plane.serves(f"{API}/{one}") for one in ("workloads", "resourceflavors")), "the CRDs"
    )
    control_plane.kubectl("apply", "-f-", stdin=kueue.flavor("default"))
    tolerations = [{"key": "spot", "operator": "Exists"}]
    control_plane.kubectl(
        "apply", "-f-", stdin=kueue.flavor("spot", nodeLabels={"pool": "spot"}, tolerations=tolerations)
    )
    yield
    control_plane.kubectl("delete", "-f-", stdin=kueue.definitions())


@pytest.fixture
def queue(scene, installed):
    scene.add_claim()
    return Queue(scene)


def admit_all(scene, queue, replicas, minimum, **spec):
    scene.apply(labels=QUEUE, replicas=replicas, minReplicas=minimum, checkpoint=ON_CLAIM, backoffLimit=0, **spec)
    queue.admit(*queue.workloads(1))
    gang, *extras = queue.workloads(1 + replicas - minimum)
    for extra in extras:
        queue.admit(extra)
    return gang, extras


def test_the_minimum_is_a_gang_and_each_further_replica_comes_and_goes_by_itself(scene, queue):
    scene.add_node("a", 8)
    scene.apply(labels=QUEUE, replicas=4, minReplicas=2, backoffLimit=0)
    (gang,) = queue.workloads(1)
    assert (size_of(gang), gang["spec"]["queueName"]) == (2, "team")
    assert "admitted 0 of 4 replicas in the queue team" in scene.status(phase="Pending", reason="Queued")["message"]
    assert scene.pods_ever() == []

    queue.admit(gang)
    scene.train(2)
    first = uids(scene.pods(2))
    queue.await_conditions(gang, PodsReady="True")
    _, one, other = queue.workloads(3)
    assert size_of(one) == size_of(other) == 1
    queue.admit(one)
    queue.admit(other)
    scene.train(4)

    queue.evict(one)
    assert scene.status(phase="Running", replicas=3, reason="Queued")["resizes"][-1]["cause"] == "preemption"
    assert "admission" in queue.newest(one)["status"], "its pod still holds the GPU"
    scene.clear_leavers(1)
    returned = queue.await_conditions(one, QuotaReserved="False", Admitted="False", Requeued="True")
    assert "admission" not in returned["status"]
    queue.admit(one)
    main, second, *_ = scene.train(4)
    assert uids(scene.pods(4))[:2] == first

    scene.scale(2)
    scene.clear_leavers(2)
    queue.workloads(1)
    second.say(phase="finished", exit=Exit(code=0))
    scene.succeed(main)
    for pod in scene.pods_ever():
        scene.vanish(pod)
    queue.await_conditions(gang, Finished="True")


def test_an_evicted_gang_pauses_the_job_and_gives_all_quota_back(scene, queue):
    scene.add_node("a", 8)
    gang, _ = admit_all(scene, queue, 3, 2)
    agents = scene.train(3)
    queue.evict(gang, "PodsReadyTimeout")
    scene.status(phase="Pending", reason="Queued", failures=0)
    assert any(generation.halt for generation in agents[0].generations), "it has saved a checkpoint"
    scene.clear_leavers(3)
    queue.await_conditions(gang, QuotaReserved="False", Requeued="False")
    queue.admit(*queue.workloads(1))
    scene.train(2)

    scene.edit(suspend=True)
    scene.clear_leavers(2)
    queue.workloads(0)


def test_each_pod_goes_where_its_admission_says(scene, queue):
    scene.add_node("fixed", 4)
    scene.add_node("spot", 4, {"pool": "spot"}, taints=[{"key": "spot", "effect": "NoSchedule"}])
    scene.apply(labels=QUEUE, replicas=2)
    queue.admit(*queue.workloads(1))
    scene.train(1)
    _, extra = queue.workloads(2)
    queue.admit(extra, flavor="spot", updates={"name": "main", "annotations": {"provisioned": "yes"}})
    scene.train(2)
    pods = scene.pods(2)
    assert list(map(scene.node_of, pods)) == ["fixed", "spot"]
    assert [pod["metadata"]["annotations"].get("provisioned") for pod in pods] == [None, "yes"]
    queue.evict(extra)
    assert uids(scene.pods(1)) == uids(pods[:1])


def test_a_topology_assignment_is_refused_by_name(scene, queue):
    scene.add_node("a", 1)
    scene.apply(labels=QUEUE)
    queue.admit(*queue.workloads(1), topologyAssignment={"levels": ["kubernetes.io/hostname"]})
    assert "topologyAssignment" in scene.status(phase="Pending", reason="KueueUnusable")["message"]


def test_it_neither_takes_from_other_jobs_nor_gives_to_them(scene, queue):
    scene.add_node("a", 4)
    scene.add_priority_class("urgent", 100)
    scene.add_priority_class("most", 200)
    scene.apply("plain", replicas=2)
    scene.train(2, "plain")
    gang, _ = admit_all(scene, queue, 4, 1, template=template({"priorityClassName": "urgent"}))
    assert gang["spec"]["priority"] == 100
    scene.train(2)
    scene.status(reason="InsufficientCapacity")
    scene.apply("hurry", replicas=2, minReplicas=2, template=template({"priorityClassName": "most"}))
    scene.status("hurry", reason="InsufficientCapacity")
    assert len(scene.pods_ever()) == 4


def test_a_recreated_job_starts_again_at_the_size_that_is_left(scene, queue):
    scene.add_node("a", 4)
    _, (extra,) = admit_all(scene, queue, 2, 1, resizeStrategy="Recreate")

    def starts_on(count):
        pods = scene.server.request("GET", f"{scene.core}/pods")["items"]
        for pod in (pod for pod in pods if "deletionTimestamp" in pod["metadata"]):
            scene.vanish(pod)
        return len(pods) == count == scene.status()["internal"]["roster"]["size"] if count == 2 else len(pods) == 1

    eventually(lambda: starts_on(2), "two pods")
    queue.evict(extra)
    eventually(lambda: starts_on(1), "one pod")
    queue.await_conditions(extra, QuotaReserved="False")
    assert scene.status()["failures"] == 0
