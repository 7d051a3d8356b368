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
