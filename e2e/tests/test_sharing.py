"""Jobs that compete for the cluster's GPUs."""

import json

import pytest

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")

GPUS = 4


@pytest.fixture
def four_gpus(namespace):
    """By quota, so that the cluster may be of any size, and few pods have to start."""
    namespace.kubectl("create", "quota", "gpus", f"--hard=requests.nvidia.com/gpu={GPUS}")
    yield
    namespace.kubectl("delete", "quota", "gpus")


@pytest.fixture
def urgent(namespace):
    namespace.kubectl("create", "priorityclass", namespace.name, "--value=1000")
    yield namespace.name
    namespace.kubectl("delete", "priorityclass", namespace.name)


def test_an_urgent_job_shrinks_a_running_one_which_grows_back_unchanged(script, undisturbed, four_gpus, urgent):
    ordinary = script.start("ordinary", replicas=GPUS, minReplicas=2, backoffLimit=0)
    ordinary.wait_until_training(GPUS)
    before = ordinary.workers()

    hurried = script.start("hurried", replicas=1, priority=urgent)
    hurried.wait_until_training(1)
    assert f"wants {GPUS} replicas, has 3" in ordinary.wait_until_training(3)["message"]
    stayed = ordinary.workers()
    script.finish(hurried)
    ordinary.wait_until_training(GPUS)

    assert set(stayed) == set(before) & set(ordinary.workers())
    status = script.finish(ordinary)
    print(json.dumps(status["resizes"], indent=1))
    assert [(one["cause"], one["toWorldSize"]) for one in status["resizes"]][-2:] == [("preemption", 3), ("scale", 4)]
    script.assert_same_bits(ordinary, undisturbed)


def test_a_job_that_scales_well_gets_more_than_one_that_does_not(script, four_gpus):
    spec = {"replicas": 2, "reproducibility": "Rounding"}
    well = script.start("scales-well", env={"HURRY": "/", "SECONDS_A_SAMPLE": "0.1"}, **spec)
    badly = script.start("scales-badly", **spec)  # its time goes by in the loop's body, at any size
    for job in (well, badly):
        job.wait_until("its steps have been timed", lambda status: "stepTime" in status)
        job.scale(GPUS)

    badly.wait_until_training(1)
    status = well.wait_until_training(3)
    print(status["stepTime"], badly.status()["stepTime"], sep="\n")
    assert status["secondsLeft"] > 0
