"""A job's demand is a moment older than the cache, and an allocation may fall in between."""

import pytest

from steadystep_operator.allocation.snapshot import AllocatorConfig, Request
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.capacity.allocation_loop import AllocationLoop
from steadystep_operator.kube.capacity.demand import Demand
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.manifests.pod_template import resolve_template
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.objects.quotas import pod_footprint
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.strategies.elastic import Elastic
from support.documents import job_document

pytestmark = pytest.mark.unit

GPU = "nvidia.com/gpu"


def stored(body, uid):
    known = {"uid": uid, "resourceVersion": "1", "generation": 1, "creationTimestamp": "2020-01-01T00:00:00Z"}
    return {**body, "metadata": {"namespace": "default", **body["metadata"], **known}}


def demand(key, wanted, **fields):
    return Demand(Request(key, wanted, max(1, wanted), {GPU: 1000}, **fields), pod_footprint({"containers": []}))


def test_the_room_of_a_pod_that_has_just_gone_is_not_counted_twice():
    cache = Cache()
    allocation_loop = AllocationLoop(cache, AllocatorConfig(), wake=lambda _: None)
    status = {"allocatable": {GPU: "2"}, "conditions": [{"type": "Ready", "status": "True"}]}
    cache.nodes.put(stored({"metadata": {"name": "a"}, "status": status}, "a"))
    cache.jobs.put(stored(job_document(), "leaving"))
    job = cache.jobs["leaving"].job
    assert isinstance(job, TrainingJob)
    for serial in range(2):
        template = resolve_template(job, OperatorOptions(trainer_image="any"), Elastic().prepare)
        pod = Elastic().pod(job, template, 1, Launch(serial, "a", 2, 0))
        cache.pods.put(stored(pod, f"pod-{serial}"))
    urgent, other = demand("urgent", 2, priority=1), demand("other", 1)
    for one in (demand("leaving", 0, releasing=("a", "a")), urgent, other):
        allocation_loop.submit(one)

    cache.pods.remove("pod-0")
    allocation_loop.share_out()
    assert (allocation_loop.submit(urgent).grant.size, allocation_loop.submit(other).grant.size) == (2, 0)

    cache.pods.remove("pod-1")
    allocation_loop.submit(demand("leaving", 0))
    allocation_loop.share_out()
    assert (allocation_loop.submit(urgent).grant.additions, allocation_loop.submit(other).grant.size) == (("a", "a"), 0)
