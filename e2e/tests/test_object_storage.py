"""The example job with no claim: its output is on a real S3 server beside the control plane."""

import json

import pytest

from e2e.harness.locations import REPOSITORY
from e2e.harness.network import CONTROL_PLANE_ADDRESS
from e2e.harness.power import is_own_cluster
from e2e.tests.jobs import Job
from store.s3_server import started

pytestmark = [pytest.mark.timeout(1200), pytest.mark.usefixtures("jobs_removed_afterwards")]


def test_the_example_is_scaled_paused_and_finished_with_no_claim(namespace, claim, fixed_example, tmp_path):
    if not is_own_cluster(namespace.access):
        pytest.skip("only the harness's own cluster can reach a server on this machine")
    (tmp_path / "server").mkdir()
    with started(tmp_path / "server", CONTROL_PLANE_ADDRESS) as s3:
        keys = (f"--from-literal={name}={value}" for name, value in s3.variables.items())
        namespace.kubectl("create", "secret", "generic", "bucket", *keys)
        namespace.kubectl("apply", f"--filename={REPOSITORY / 'examples/object-storage.yaml'}")
        job = Job(namespace, "gpt")
        job.wait_until_training(2)
        assert not any("persistentVolumeClaim" in volume for pod in job.pods() for volume in pod["spec"]["volumes"])
        job.scale(0)
        paused = job.wait_until("it is paused", lambda status: status["phase"] == "Suspended" and not job.pods())
        job.scale(1)
        status = job.wait_until_succeeded()
        copy = s3.download(status["outputPath"], tmp_path / "copy")

    log = [json.loads(line) for line in (copy / "steps.jsonl").read_text().splitlines()]
    fixed = claim.steps(fixed_example.wait_until_succeeded()["outputPath"])
    step = paused["lastCheckpoint"]
    assert [line["worldSize"] for line in log] == [2] * step + [1] * (1000 - step)
    for key in ("step", "lr", "dataDigest"):
        assert [line[key] for line in log] == [line[key] for line in fixed]
    assert [line["loss"] for line in log] == pytest.approx([line["loss"] for line in fixed], abs=1e-4)
    assert (copy / "model.pt").exists()
    assert {one["type"]: one["status"] for one in status["conditions"]}["DurableOutput"] == "True"
