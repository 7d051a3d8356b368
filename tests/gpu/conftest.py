"""These tests use a GPU where there is one, and the simulated device elsewhere."""

import itertools
import os
import sys

import pytest
import torch

from support.jobs import finish, run_command, start
from support.training import FRAMEWORK_WORKER, WORKER, Lab

HAS_GPU = torch.cuda.is_available()


class SimulatedLab(Lab):
    def _env(self, script):
        return super()._env({"simulated": True, **script})


class GpuLab(Lab):
    """With no program installed, and with all workers on the cards that there are."""

    def run(self, script, batch, micro=None, expect=0, resize=None, **spec):
        _, *arguments = run_command(self.job(script, batch, micro, gpusPerReplica=1, **spec), self.output, resize)
        variables = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
        variables["STEADYSTEP_INTERNAL_SHARE_GPUS"] = "1"
        command = [sys.executable, "-m", "steadystep_operator.cli.main", *arguments]
        return finish(start(command, env=variables), self.output, expect)


@pytest.fixture
def new_lab(tmp_path, request):
    numbers = itertools.count()

    def new_lab(*, framework=False):
        folder, worker = tmp_path / str(next(numbers)), FRAMEWORK_WORKER if framework else WORKER
        if HAS_GPU and request.node.get_closest_marker("gpu"):
            return GpuLab(folder, [sys.executable], worker)
        return SimulatedLab(
            folder, request.getfixturevalue("python_with_frameworks" if framework else "python"), worker
        )

    return new_lab
