"""What the allocator is told while watches lag and time passes."""

import itertools

import pytest

from steadystep.contract import env
from steadystep_operator.allocation.snapshot import AllocatorConfig, Request
from steadystep_operator.api.model import timestamp
from steadystep_operator.kube.capacity.allocation_loop import MOVE_SECONDS, AllocationLoop
from steadystep_operator.kube.capacity.demand import Demand
from steadystep_operator.kube.capacity.node_usage import STEADY_SECONDS
from steadystep_operator.kube.capacity.quota_usage import LAG_SECONDS
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.objects.quotas import pod_footprint
from steadystep_operator.kube.objects.resources import pod_needs

pytestmark = pytest.mark.unit

GPUS = "requests.nvidia.com/gpu"
SETTINGS = {"name": env.SETTINGS, "value": "{}"}
ONE_GPU = {"containers": [{"name": "trainer", "env": [SETTINGS], "resources": {"limits": {"nvidia.com/gpu": 1}}}]}


class Cluster:
    def __init__(self):
        self.now, self.cache, self.woken = 10**9, Cache(), []
        self._versions = itertools.count()
        self.restart()

    def restart(self):
        self.allocation_loop = AllocationLoop(self.cache, AllocatorConfig(), self.woken.append, lambda: self.now)

    def put(self, store, name, metadata=None, **fields):
        common = {"uid": name, "name": name, "namespace": "default", "creationTimestamp": timestamp(1)}
        store.put({"metadata": {**common, "resourceVersion": next(self._versions), **(metadata or {})}, **fields})

    def node(self, name, gpus, ready=True, **condition):
        conditions = [{"type": "Ready", "status": str(ready), **condition}]
        status = {"allocatable": {"nvidia.com/gpu": gpus, "pods": 99}, "conditions": conditions}
        self.put(self.cache.nodes, name, status=status)

    def pod(self, name, node, **metadata):
        self.put(self.cache.pods, name, metadata, spec={**ONE_GPU, "nodeName": node})

    def quota(self, hard, used):
        status = {"hard": {GPUS: hard}, "used": {GPUS: used}}
        self.put(self.cache.quotas, "team", spec={"hard": {GPUS: hard}}, status=status)

    def ask(self, key, wanted, minimum=1, **fields):
        return self.allocation_loop.submit(
            Demand(Request(key, wanted, minimum, pod_needs(ONE_GPU), **fields), pod_footprint(ONE_GPU))
        )

    def grant(self, *arguments, **fields):
        self.ask(*arguments, **fields)
        self.allocation_loop.share_out()
        return self.ask(*arguments, **fields).grant


@pytest.fixture
def cluster():
    return Cluster()


def test_room_for_a_pod_that_is_being_created_goes_to_no_one_else(cluster):
    cluster.node("a", 1)
    assert cluster.grant("younger", 1, created=2).additions == ("a",)
    cluster.allocation_loop.expect("younger", {"pod": "a"})
    assert cluster.grant("older", 1, created=1).size == 0

    cluster.woken.clear()
    cluster.allocation_loop.withdraw("younger")
    assert cluster.grant("older", 1, created=1).additions == ("a",)
    assert cluster.woken == ["older"]


@pytest.mark.parametrize("used", [0, 1, 2])
def test_a_pod_counts_once_in_a_quota_however_far_its_status_has_come(cluster, used):
    cluster.node("a", 8)
    cluster.quota(hard=3, used=0)
    cluster.grant("first", 2)
    cluster.allocation_loop.expect("first", {"one": "a", "two": "a"})
    cluster.quota(hard=3, used=used)
    assert cluster.grant("second", 8, created=1).size == 1


def test_a_quota_that_still_counts_a_pod_that_has_gone_delays_a_job_and_preempts_nobody(cluster):
    cluster.node("a", 8)
    cluster.quota(hard=2, used=2)
    for name in ("stays", "goes"):
        cluster.pod(name, "a")
    cluster.ask("modest", 1, held=("a",))
    cluster.cache.pods.remove("goes")
    grant = cluster.grant("urgent", 1, priority=1)
    assert (grant.size, grant.additions) == (1, ())
    assert cluster.grant("modest", 1, held=("a",)).releases == ()
    cluster.quota(hard=2, used=1)
    assert cluster.grant("urgent", 1, priority=1).additions == ("a",)


def test_a_quotas_status_is_believed_if_it_goes_on_counting_more_than_the_pods(cluster):
    cluster.node("a", 8)
    cluster.quota(hard=3, used=1)
    cluster.pod("goes", "a")
    cluster.cache.pods.remove("goes")
    cluster.now += LAG_SECONDS
    assert "quota team allows 0 more" in cluster.grant("lm", 3).shortfall


def test_nobody_is_preempted_for_room_that_a_deleted_job_is_about_to_free(cluster):
    cluster.node("a", 2)
    cluster.pod("stays", "a")
    owner = {"kind": "TrainingJob", "uid": "deleted", "controller": True}
    ending = timestamp(cluster.now + 60)
    cluster.pod("goes", "a", deletionTimestamp=ending, ownerReferences=[owner], labels={"steadystep.dev/job": "old"})
    cluster.ask("urgent", 1, priority=1)
    assert cluster.grant("modest", 1, held=("a",)).releases == ()
    cluster.now += 120  # well past its grace period: it is stuck
    assert cluster.grant("modest", 1, held=("a",)).cause == "preemption"


def test_nobody_is_preempted_for_room_that_a_job_was_freeing_when_it_finished(cluster):
    cluster.node("a", 2)
    cluster.pod("stays", "a")
    owner = {"kind": "TrainingJob", "uid": "finished", "controller": True}
    cluster.pod("ends", "a", ownerReferences=[owner], labels={"steadystep.dev/job": "old"})
    cluster.ask("finished", 0, releasing=("a",))
    cluster.ask("urgent", 1, priority=1)
    assert cluster.grant("modest", 1, held=("a",)).releases == ()
    cluster.allocation_loop.withdraw("finished")  # its agent has reported the exit, and the kubelet has not yet
    assert cluster.grant("modest", 1, held=("a",)).releases == ()
    cluster.now += 120  # the kubelet may never do so
    assert cluster.grant("modest", 1, held=("a",)).cause == "preemption"


@pytest.mark.parametrize("watched", [True, False])
def test_a_node_that_has_flickered_is_grown_onto_only_after_a_while(cluster, watched):
    cluster.node("a", 4)
    if watched:
        cluster.node("a", 4, ready=False)
        cluster.node("a", 4)
    else:
        cluster.node("a", 4, lastTransitionTime=timestamp(cluster.now))
        cluster.restart()
    assert cluster.grant("lm", 4).size == 1
    cluster.now += STEADY_SECONDS
    assert cluster.grant("lm", 4).size == 4


def test_a_new_node_is_used_as_soon_as_it_is_ready(cluster):
    cluster.now = 60
    cluster.node("a", 4, ready=False)
    cluster.node("a", 4, lastTransitionTime=timestamp(cluster.now))
    assert cluster.grant("lm", 4).size == 4


def test_scattered_jobs_are_moved_one_at_a_time(cluster):
    for node in "abcd":
        cluster.node(node, 2)
        cluster.pod(f"on-{node}", node)
    second = {"held": ("c", "d"), "movable": True, "created": 1}
    cluster.ask("second", 2, **second)
    assert cluster.grant("first", 2, held=("a", "b"), movable=True).cause == "move"
    cluster.allocation_loop.withdraw("first")
    assert cluster.grant("second", 2, **second).cause is None
    cluster.now += MOVE_SECONDS
    assert cluster.grant("second", 2, **second).cause == "move"


@pytest.mark.parametrize(("earlier", "later"), [("a", "b"), ("b", "a")])
def test_of_jobs_created_in_one_second_the_first_to_ask_is_served(cluster, earlier, later):
    cluster.node("a", 1)
    cluster.ask(earlier, 1)
    assert cluster.grant(later, 1).size == 0
    assert cluster.grant(earlier, 1).size == 1
