"""Jobs whose processes, or whose pods, start again at a resize."""

import pytest

from e2e.tests.script import STEPS

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")


def test_an_accelerate_job_is_relaunched_in_the_pods_that_stay(script, claim):
    spec = {"program": "accelerated.py", "resizeStrategy": "Relaunch", "reproducibility": "Rounding", "backoffLimit": 0}
    fixed = script.start("accelerated-fixed", replicas=1, env={"HURRY": "/"}, **spec)
    job = script.start("accelerated", replicas=1, **spec)
    job.wait_until_training(1)
    (first,) = (pod["metadata"]["uid"] for pod in job.pods())
    for replicas in (3, 2):
        job.scale(replicas)
        job.wait_until_training(replicas)

    assert job.pods()[0]["metadata"]["uid"] == first
    status = script.finish(job)
    fixed.wait_until_succeeded()
    print(*status["resizes"], sep="\n")
    assert [(one["fromWorldSize"], one["toWorldSize"]) for one in status["resizes"]] == [(1, 3), (3, 2)]
    assert f"match in all {STEPS} steps" in claim.run("steadystep", "compare", job.name, fixed.name)
