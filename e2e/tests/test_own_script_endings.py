"""Users' scripts that run to their end with nothing done to them."""

import pytest

from e2e.harness.locations import REPOSITORY
from e2e.harness.programs import wait_for


@pytest.fixture(scope="module")
def unattended(script):
    """They run side by side."""
    guide = {
        "batch": {"globalSize": 64},
        "duration": {"epochs": 5},
        "learningRate": None,
        "reproducibility": "Rounding",
    }
    jobs = [
        script.start("buggy", replicas=1, backoffLimit=1, env={"HURRY": "/", "RAISE_AT": "3"}),
        script.start("large", replicas=1, backoffLimit=0, program="large_batches.py"),
        script.start("guide", replicas=2, minReplicas=2, program="migration.py", **guide),
    ]
    yield {job.name: job for job in jobs}
    for job in jobs:
        job.delete()


def test_a_script_that_raises_fails_the_job_with_its_traceback(unattended):
    job = unattended["buggy"]
    job.namespace.kubectl("wait", "--for=condition=Failed", "trainingjob/buggy", "--timeout=4m")
    status = job.status()
    (failed,) = (condition for condition in status["conditions"] if condition["type"] == "Failed")
    assert status["phase"] == "Failed"
    assert 'File "/script/train.py", line' in failed["message"]
    assert "ZeroDivisionError: a bug in step 3" in failed["message"]
    wait_for("its GPU to be free", lambda: not job.running_pods())


def test_two_loaders_with_batches_of_128_mib_run_by_default(unattended):
    assert unattended["large"].wait_until_succeeded()["step"] == 2


def test_the_guides_script_trains_alike_under_plain_python_and_on_the_cluster(unattended, claim):
    claim.run("python", "-c", (REPOSITORY / "examples/migration/train.py").read_text())
    unattended["guide"].wait_until_succeeded()
    assert "match in all 80 steps" in claim.run("steadystep", "compare", "guide", "output")
