"""A user's script and pod template, and what may happen to a job while it trains."""

from dataclasses import replace

import pytest

from e2e.harness.programs import run, wait_for
from e2e.tests.jobs import IN_POD
from e2e.tests.prometheus import labels
from e2e.tests.script import STEPS

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")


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
    assert script.finish(job)["step"] == STEPS
    script.assert_same_bits(job, undisturbed)
    wait_for("the sidecars to go, and so its GPUs to be free", lambda: not job.running_pods())


def test_a_joiner_with_an_edited_script_is_turned_away_and_status_says_why(script, undisturbed):
    def publish(text):
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "edited"}, "data": {"train.py": text}}
        script.namespace.access.apply(manifest, f"--namespace={script.namespace.name}")

    publish(original := (IN_POD / "train.py").read_text())
    job = replace(script, config_map="edited").start("edited", replicas=1, backoffLimit=0)
    job.wait_until_training(1)
    workers = job.workers()
    publish(original.replace("mse_loss", "l1_loss"))
    job.scale(2)
    job.wait_until("the joiner is turned away", lambda status: status.get("reason") == "JoinerTurnedAway")
    job.wait_until_training(1)

    summary = " ".join(run(*job.command("status")).split())
    for words in ("with 1 of 2 replicas", "Problem JoinerTurnedAway", "the loss differs", "What to do Undo the change"):
        assert words in summary
    assert job.workers() == workers
    assert script.finish(job)["internal"]["nextSerial"] == 2, "no other joiner was tried"
    script.assert_same_bits(job, undisturbed)


def test_a_job_keeps_its_template_and_when_deleted_leaves_only_its_output(script, prometheus):
    job = script.start("removed", replicas=1)
    reached = job.wait_until_training(1)["step"]
    (pod,) = job.pods()
    assert pod["metadata"]["labels"]["team"] == "vision"
    assert [container["name"] for container in pod["spec"]["containers"]] == ["sidecar", "trainer"]
    probe = "echo $STEADYSTEP_GLOBAL_BATCH_SIZE $STEADYSTEP_ACCUMULATION_STEPS $(stat -fc %T /dev/shm) $(id -u)"
    seen = job.namespace.kubectl("exec", pod["metadata"]["name"], "--container=trainer", "--", "sh", "-c", probe)
    assert seen.split() == ["24", "3", "tmpfs", "65532"]

    wait_for("its series", lambda: prometheus.query(labels(job)))
    job.delete()
    # A failed scrape would hide the series too.
    wait_for("its series to go", lambda: prometheus.query(f"up == 1 unless on () {labels(job)}"))
    assert len(script.claim.steps(job.name)) >= reached
