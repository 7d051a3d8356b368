"""A user's script and pod template, and what may happen to a job while it trains."""

import pytest

from e2e.harness.locations import REPOSITORY
from e2e.harness.programs import wait_for
from e2e.tests.prometheus import labels
from e2e.tests.script import STEPS

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")


def test_the_template_is_kept_and_a_sidecar_does_not_hold_the_job_up(script):
    job = script.start("template", replicas=1)
    job.wait_until_training(1)
    (pod,) = job.pods()
    assert pod["metadata"]["labels"]["team"] == "vision"
    assert [container["name"] for container in pod["spec"]["containers"]] == ["sidecar", "trainer"]
    probe = "echo $STEADYSTEP_GLOBAL_BATCH_SIZE $STEADYSTEP_ACCUMULATION_STEPS $(stat -fc %T /dev/shm) $(id -u)"
    seen = job.namespace.kubectl("exec", pod["metadata"]["name"], "--container=trainer", "--", "sh", "-c", probe)
    assert seen.split() == ["24", "3", "tmpfs", "65532"]

    assert script.finish(job)["step"] == STEPS
    wait_for("its GPU to be free", lambda: not job.running_pods())


def test_it_pauses_at_zero_and_resumes_at_another_size(script, undisturbed):
    job = script.start("paused", replicas=2)
    reached = job.wait_until_training(2)["step"]
    job.scale(0)
    paused = job.wait_until("it pauses", lambda status: status.get("phase") == "Suspended" and not job.pods())
    assert paused["lastCheckpoint"] == paused["step"] >= reached

    job.scale(3)
    job.wait_until_training(3)
    script.finish(job)
    sizes = [step["worldSize"] for step in script.claim.steps(job.name)]
    assert (sizes[paused["step"] - 1], sizes[paused["step"]]) == (2, 3)
    script.assert_same_bits(job, undisturbed)


def test_a_killed_worker_is_replaced_at_no_cost_and_the_other_goes_on(script, undisturbed):
    job = script.start("killed", replicas=2, backoffLimit=0)
    job.wait_until_training(2)
    lost, kept = job.workers()
    job.namespace.kubectl("exec", lost.pod, "--container=trainer", "--", "sh", "-c", f"kill -KILL {lost.pid}")
    job.wait_until("it grows back", lambda status: 2 in [resize["toWorldSize"] for resize in status.get("resizes", [])])
    job.wait_until_training(2)
    workers = job.workers()
    assert kept in workers
    assert lost not in workers
    script.finish(job)
    script.assert_same_bits(job, undisturbed)


def test_deleting_a_job_removes_its_pods_and_series_but_not_its_output(script, prometheus):
    job = script.start("removed", replicas=1)
    reached = job.wait_until_training(1)["step"]
    wait_for("its series", lambda: prometheus.query(labels(job)))
    job.delete()
    # A failed scrape would hide the series too.
    wait_for("its series to go", lambda: prometheus.query(f"up == 1 unless on () {labels(job)}"))
    assert len(script.claim.steps(job.name)) >= reached


def test_a_script_that_raises_fails_the_job_with_its_traceback(script):
    job = script.start("buggy", replicas=1, backoffLimit=1, env={"HURRY": "/", "RAISE_AT": "3"})
    job.namespace.kubectl("wait", "--for=condition=Failed", "trainingjob/buggy", "--timeout=4m")
    status = job.status()
    (failed,) = (condition for condition in status["conditions"] if condition["type"] == "Failed")
    assert status["phase"] == "Failed"
    assert 'File "/script/train.py", line' in failed["message"]
    assert "ZeroDivisionError: a bug in step 3" in failed["message"]
    wait_for("its GPU to be free", lambda: not job.running_pods())


def test_two_loaders_with_batches_of_128_mib_run_by_default(script):
    assert (
        script.start("large", replicas=1, backoffLimit=0, program="large_batches.py").wait_until_succeeded()["step"]
        == 2
    )


def test_the_guides_script_trains_alike_under_plain_python_and_on_the_cluster(script, claim):
    spec = {"batch": {"globalSize": 64}, "duration": {"epochs": 5}, "learningRate": None, "reproducibility": "Rounding"}
    job = script.start("guide", replicas=2, program="migration.py", **spec)
    claim.run("python", "-c", (REPOSITORY / "examples/migration/train.py").read_text())
    job.wait_until_succeeded()
    assert "match in all 80 steps" in claim.run("steadystep", "compare", "guide", "output")
