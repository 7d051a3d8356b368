"""Which GPUs the workers of a local run get."""

import re

import pytest

from steadystep.contract import env
from support.fake_gpus import with_nvidia_smi
from support.jobs import finish, job_file, run_command, start

SMALL = {"batch": {"globalSize": 8}, "duration": {"steps": 2}}
SAY = 'echo "sees $CUDA_VISIBLE_DEVICES as <$NCCL_HOSTID> on <$NCCL_SOCKET_IFNAME>"'


def seen_by_workers(tmp_path, python, variables, **spec):
    """Each worker says it, and waits until all have."""
    workers = spec["replicas"] * spec["gpusPerReplica"]
    wait = f"touch {tmp_path}/said-$RANK; until [ `ls {tmp_path}/said-* | wc -l` = {workers} ]; do sleep 0.02; done"
    job = job_file(tmp_path, ["sh", "-c", f"{SAY}; {wait}"], **SMALL, **spec)
    text = finish(start([*python, *run_command(job, tmp_path / "output")], env=variables), tmp_path, expect=None).text
    return sorted(re.findall(r"sees (\S*) as <(.*)> on <(.*)>", text)), text


@pytest.mark.parametrize("strategy", ["InPlace", "Recreate"])
def test_each_replica_has_its_own(tmp_path, python, strategy):
    gpus = with_nvidia_smi(tmp_path, "GPU-a", "GPU-b", "GPU-c") | {"NCCL_SOCKET_IFNAME": ""}
    seen, _ = seen_by_workers(tmp_path, python, gpus, replicas=2, gpusPerReplica=1, resizeStrategy=strategy)
    assert seen == [("GPU-a", "", ""), ("GPU-b", "", "")]


def test_too_few_are_refused(tmp_path, python):
    seen, text = seen_by_workers(tmp_path, python, with_nvidia_smi(tmp_path, "GPU-a"), replicas=2, gpusPerReplica=1)
    assert seen == []
    assert "need 2 GPUs, and this machine has 1" in text


@pytest.mark.parametrize(("strategy", "each"), [("InPlace", 2), ("Recreate", 1)])
def test_workers_that_share_one_are_each_a_host_to_nccl(tmp_path, python, strategy, each):
    shared = with_nvidia_smi(tmp_path, "GPU-a") | {env.SHARE_GPUS: "1"}
    seen, _ = seen_by_workers(tmp_path, python, shared, replicas=2, gpusPerReplica=each, resizeStrategy=strategy)
    assert {(gpu, interface) for gpu, _, interface in seen} == {("GPU-a", "lo")}
    assert len({host for _, host, _ in seen if host}) == 2 * each
