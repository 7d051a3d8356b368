"""Runs wherever there is a GPU. Several workers need as many GPUs, since NCCL cannot share one."""

import sys

import pytest
import torch

from support.jobs import finish, run_command, start
from support.training import Lab, assert_same_experiment, batches_of, mishap, plain_loop, script

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")


def run_on_gpus(folder, script, resize=None, **spec):
    lab = Lab(folder, [sys.executable])
    job = lab.job(script, 12, 3, duration={"steps": 20}, gpusPerReplica=1, **spec)
    visible = ",".join(map(str, range(GPUS)))
    run = finish(start(run_command(job, lab.output, resize), env={"CUDA_VISIBLE_DEVICES": visible}), lab.output)
    assert "Training on GPUs" in run.text
    return run


@pytest.mark.parametrize("reproducibility", ["Rounding", "Bitwise"])
@pytest.mark.parametrize("resize", [None, pytest.param("5:2,12:1", marks=needs_two)])
def test_the_plain_loops_weights(tmp_path, reproducibility, resize):
    run = run_on_gpus(tmp_path, script(), resize, reproducibility=reproducibility)

    assert_same_experiment(run, plain_loop(script(), batches_of(50, 12, steps=20)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(tmp_path, precision):
    run = run_on_gpus(tmp_path, script("Half", 48, run={"precision": precision}))

    skipped = {line["step"] for line in run.log if "skipped" in line}
    assert_same_experiment(run, plain_loop(script("Half", 48), batches_of(48, 12, steps=20), skip=skipped), 2e-2)


@needs_two
def test_the_same_bytes_through_a_kill(tmp_path):
    killed = script("Noisy", 48, mishaps=[mishap("SIGKILL", 9, "backward", 0)])
    disturbed = run_on_gpus(tmp_path / "killed", killed, replicas=2, reproducibility="Bitwise")

    assert (
        disturbed.weight_bytes
        == run_on_gpus(tmp_path / "alone", script("Noisy", 48), reproducibility="Bitwise").weight_bytes
    )
