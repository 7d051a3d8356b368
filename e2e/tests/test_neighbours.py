"""A job beside a drain, a restless autoscaler and Kueue, on real kubelets."""

import json
import random
import time

import pytest

from e2e.harness.programs import wait_for
from kube.neighbours import kueue_stand_in as kueue

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")


def test_a_drain_under_a_job_at_its_minimum_does_not_stop_it(script, undisturbed, access):
    job = script.start("drained", replicas=2, minReplicas=2, backoffLimit=0)
    job.wait_until_training(2)
    node = job.workers()[0].node
    try:
        access.kubectl(
            "drain", node, f"--pod-selector=steadystep.dev/job={job.name}", "--delete-emptydir-data", "--timeout=3m"
        )
        status = job.wait_until_training(2)
    finally:
        access.kubectl("uncordon", node)
    assert node not in [worker.node for worker in job.workers()]
    script.finish(job)

    print("Training stood still for", [resize["pauseSeconds"] for resize in status["resizes"]], "seconds")
    assert {resize["cause"] for resize in status["resizes"]} <= {"move", "drain"}
    assert status["resizes"][0]["toWorldSize"] > 2, "the replacement trained first"
    assert min(step["worldSize"] for step in script.claim.steps(job.name)) == 2
    script.assert_same_bits(job, undisturbed)


def test_thirty_scales_in_thirty_seconds_strand_no_gpu(script, undisturbed):
    job, draw, size = script.start("restless", replicas=2, backoffLimit=0), random.Random(0), 2
    job.wait_until_training(2)
    began = time.monotonic()
    for second in range(30):
        time.sleep(max(0, began + second - time.monotonic()))  # the pace of the input, and no wait for a result
        job.scale(size := draw.choice([other for other in range(1, 6) if other != size]) if second < 29 else 3)
    # Half of the grace period that a pod which had missed its signal would sit out.
    wait_for("all other pods to go", lambda: len(job.pods()) == 3, timeout=60)
    assert job.wait_until_training(3)["failures"] == 0
    script.finish(job)
    script.assert_same_bits(job, undisturbed)


def test_a_job_shrinks_and_grows_as_kueue_evicts_and_admits_a_workload(script, undisturbed, access):
    def workloads(count):
        found = wait_for("the Workloads", lambda: len(items := namespace.get("workloads")["items"]) == count and items)
        return sorted(found, key=lambda one: "-min" not in one["metadata"]["name"])

    def write(workload, patch):
        name = f"workload/{workload['metadata']['name']}"
        namespace.kubectl("patch", name, "--subresource=status", "--type=merge", f"--patch={json.dumps(patch)}")

    namespace = script.namespace
    if access.kubectl("api-resources", f"--api-group={kueue.GROUP}", "--output=name").strip():
        pytest.skip("this cluster has a Kueue of its own")
    access.kubectl("create", "--filename=-", stdin=kueue.definitions())
    try:
        access.kubectl("wait", "--for=condition=Established", "--filename=-", stdin=kueue.definitions())
        access.kubectl("create", "--filename=-", stdin=kueue.flavor("default"))
        job = script.start("queued", replicas=2, labels=kueue.QUEUE, backoffLimit=0)
        write(gang := workloads(1)[0], kueue.admission(gang))
        write(extra := workloads(2)[1], kueue.admission(extra))
        job.wait_until_training(2)
        first = job.workers()

        write(extra, kueue.eviction(workloads(2)[1]))
        assert job.wait_until_training(1)["reason"] == "Queued"
        wait_for("its quota to be given back", lambda: "admission" not in workloads(2)[1]["status"])
        write(extra, kueue.admission(workloads(2)[1]))
        job.wait_until_training(2)
        assert set(first) & set(job.workers())
        script.finish(job)
        script.assert_same_bits(job, undisturbed)
        wait_for("its end", lambda: all(kueue.conditions_of(one).get("Finished") == "True" for one in workloads(2)))
    finally:
        access.kubectl("delete", "--filename=-", stdin=kueue.definitions())
