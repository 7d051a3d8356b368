"""A worker that was given a GPU and finds none."""

import pytest
import torch

from steadystep.contract import env
from steadystep.integrations._core.feed import ProcessRank
from steadystep.integrations._core.session import Session
from steadystep.training.base.cuda import likely_cause
from steadystep.training.data.loading import LoaderOptions
from support.jobs import finish, job_file, run_command, start
from support.training import WORKER

NONE_FOUND = "This pod was given GPUs, and torch finds none."


@pytest.mark.unit
@pytest.mark.parametrize(
    ("built_for", "supported", "visible", "cause", "remedy"),
    [
        (None, "13.0", None, "built for the CPU alone", "CUDA build"),
        ("13.0", None, None, "libcuda.so.1", "runtimeClassName"),
        ("13.0", "12.4", None, "it supports CUDA 12.4, and torch is built for CUDA 13.0", "driver 580 or later"),
        ("14.1", "13.0", "0", "too old", "a newer driver"),
        ("12.8", "12.2", "", "CUDA_VISIBLE_DEVICES is ''", "Remove that variable"),
        ("12.8", "13.0", None, "torch says: Error 802: system not yet initialized.", "Fabric Manager"),
    ],
)
def test_the_likely_cause(built_for, supported, visible, cause, remedy):
    missing = likely_cause(built_for, supported, visible, RuntimeError("Error 802: system not yet initialized\nat"))
    assert cause in missing.cause
    assert remedy in missing.remedy
    assert missing.on_any_node == (built_for is None)


@pytest.mark.parametrize("strategy", ["InPlace", "Relaunch"])
def test_it_fails_and_under_relaunch_before_its_script_has_begun(tmp_path, python, strategy):
    variables = {env.NEEDS_GPU: "1", "SCRIPT": f'{{"problem": "Regression", "samples": 8, "notes": "{tmp_path}"}}'}
    command = [*python, WORKER] if strategy == "InPlace" else ["touch", str(tmp_path / "begun")]
    job = job_file(
        tmp_path, command, variables, batch={"globalSize": 8}, duration={"steps": 2}, resizeStrategy=strategy
    )

    failed = finish(start([*python, *run_command(job, tmp_path / "output")]), tmp_path / "output", expect=None)

    assert f"Failed: {NONE_FOUND}" in failed.text
    assert failed.log == []
    assert not (tmp_path / "begun").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this process has a GPU")
def test_a_framework_that_has_no_agent_fails_too(monkeypatch):
    monkeypatch.setenv(env.NEEDS_GPU, "1")
    arguments = {"global_batch_size": 2, "steps": 1}
    with pytest.raises(ValueError, match=NONE_FOUND):
        Session(torch.ones(4), None, ProcessRank(0, 1, torch.device("cpu")), arguments, None, LoaderOptions(0))
