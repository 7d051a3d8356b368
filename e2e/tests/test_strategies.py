"""Jobs whose processes, or whose pods, start again at a resize."""

import json

import pytest

from e2e.harness.programs import wait_for
from e2e.tests.script import STEPS

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")


def test_an_accelerate_job_is_relaunched_in_the_pods_that_stay(script, claim):
    spec = {"program": "accelerated.py", "resizeStrategy": "Relaunch", "reproducibility": "Rounding", "backoffLimit": 0}
    fixed = script.start("accelerated-fixed", replicas=1, env={"HURRY": "/"}, **spec)
    job = script.start("accelerated", replicas=1, **spec)
    pods = {}
    for replicas in (1, 3, 2):
        job.scale(replicas)
        job.wait_until_training(replicas)
        pods[replicas] = {pod["metadata"]["uid"] for pod in job.running_pods()}

    # The first pod may be the one to leave: it is the farthest, if the other job filled its node.
    assert pods[1] < pods[3] > pods[2]
    status = script.finish(job)
    fixed.wait_until_succeeded()
    print(*status["resizes"], sep="\n")
    assert [(one["fromWorldSize"], one["toWorldSize"]) for one in status["resizes"]] == [(1, 3), (3, 2)]
    assert f"match in all {STEPS} steps" in claim.run("steadystep", "compare", job.name, fixed.name)


def test_a_plain_torchrun_script_is_recreated_with_fresh_figures(script, claim):
    spec = {"program": "plain_ddp.py", "runner": "torchrun", "resizeStrategy": "Recreate", "backoffLimit": 0}
    job = script.start("plain", replicas=2, reproducibility="Rounding", **spec)

    def log():
        return [json.loads(line) for line in claim.run("sh", "-c", "cat plain/log.jsonl || true").splitlines()]

    wait_for("a step on two pods", log, interval=1)
    before = {pod["metadata"]["uid"] for pod in job.pods()}
    job.scale(3)
    wait_for("a step on three pods", lambda: log()[-1]["worldSize"] == 3, interval=1)
    assert before.isdisjoint(pod["metadata"]["uid"] for pod in job.pods())

    status = script.finish(job)
    print(*status["resizes"], sep="\n")
    assert [(one["fromWorldSize"], one["toWorldSize"]) for one in status["resizes"]] == [(2, 3)]
    lines = {line["step"]: line for line in log()}
    assert [line["samples"] for line in lines.values()] == [24] * STEPS
    assert [line["lr"] for line in lines.values()] == pytest.approx([1 - done / STEPS for done in range(STEPS)])
