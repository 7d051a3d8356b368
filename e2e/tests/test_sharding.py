"""A job whose optimizer state is spread over its pods."""

import pytest

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")


def test_a_sharded_job_is_scaled_in_place_to_the_bits_of_an_unsharded_one(script):
    fixed = script.start("unsharded", replicas=1, env={"HURRY": "/"})
    job = script.start("sharded", replicas=3, sharding="Optimizer", backoffLimit=0)
    pods = {}
    for replicas in (3, 4, 2):
        job.scale(replicas)
        job.wait_until_training(replicas)
        pods[replicas] = {pod["metadata"]["uid"] for pod in job.running_pods()}

    assert pods[3] < pods[4] > pods[2]
    status = script.finish(job)
    fixed.wait_until_succeeded()
    print(*status["resizes"], sep="\n")
    assert [(one["fromWorldSize"], one["toWorldSize"]) for one in status["resizes"]] == [(3, 4), (4, 2)]
    assert "shard-00001.safetensors" in script.claim.run("ls", "-R", f"{job.name}/checkpoints")
    script.assert_same_bits(job, fixed)
