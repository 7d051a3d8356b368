"""One job through an upgrade, a drain, a dead node and the loss of the operator. It runs last: the node stays dead."""

import pytest

from e2e.harness.locations import REPOSITORY
from e2e.harness.power import cut_power, is_own_cluster
from e2e.harness.release import OPERATOR_NAMESPACE, RELEASE

OPERATOR = f"--namespace={OPERATOR_NAMESPACE}"

pytestmark = [pytest.mark.timeout(1200), pytest.mark.usefixtures("jobs_removed_afterwards")]


def wait_until_regrown(job, replicas, cause):
    def regrown(status):
        resizes = status.get("resizes", [])
        return cause in status.get("resizeCounts", {}) and resizes[-1]["toWorldSize"] == replicas

    return job.wait_until(f"it is back on {replicas} after the {cause}", regrown)


def test_it_ends_with_the_weights_of_an_undisturbed_run(script, undisturbed, access):
    if not is_own_cluster(access):
        pytest.skip("only the harness's own nodes can have their power cut")
    job = script.start("survivor", replicas=3, backoffLimit=0)
    job.wait_until_training(3)
    first = job.workers()

    values = "--set=operator.replicas=2,networkPolicy.enabled=true"
    access.helm("upgrade", RELEASE, REPOSITORY / "charts/steadystep", OPERATOR, "--reuse-values", values, "--wait")
    assert not job.wait_until_training(3).get("resizes")
    assert job.workers() == first

    (main,) = (worker for worker in first if worker.pod == job.status()["internal"]["roster"]["members"][0])
    (drained,) = {worker.node for worker in first} - {main.node}
    access.kubectl(
        "drain", drained, f"--pod-selector=steadystep.dev/job={job.name}", "--delete-emptydir-data", "--timeout=3m"
    )
    wait_until_regrown(job, 3, "drain")
    access.kubectl("uncordon", drained)
    (survivor,) = (worker for worker in job.workers() if worker.node != main.node)
    assert survivor.node != drained

    cut_power(access, main.node)
    wait_until_regrown(job, 3, "failure")
    assert main.pod in [pod["metadata"]["name"] for pod in job.pods()], "it did not wait for the dead node's pods"
    access.kubectl("delete", "node", main.node)
    for namespace in (job.namespace.name, OPERATOR_NAMESPACE):
        dead = (f"--namespace={namespace}", f"--field-selector=spec.nodeName={main.node}")
        access.kubectl("delete", "pods", "--force", *dead)
    script.claim.start_reader()

    job.scale(4)
    job.wait_until("it is resizing", lambda status: status.get("phase") == "Resizing")
    access.kubectl("delete", "pods", f"--selector=app.kubernetes.io/instance={RELEASE}", "--force", OPERATOR)
    job.wait_until_training(4)
    assert survivor in job.workers()

    status = script.finish(job)
    print(*status["resizes"], sep="\n")
    assert status["failures"] == 0
    assert "ProgressLost" not in [one["type"] for one in status["conditions"] if one["status"] == "True"]
    assert status["internal"]["nextSerial"] == 3 + 1 + 2 + 1, "no pod was made twice"
    script.assert_same_bits(job, undisturbed)
