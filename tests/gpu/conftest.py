"""These tests use a GPU where there is one, and the simulated device elsewhere."""

import itertools
import os
import sys

import pytest
import torch

from steadystep.contract import env
from support.jobs import finish, run_command, start
from support.training import FRAMEWORK_WORKER, WORKER, Lab

HAS_GPU = torch.cuda.is_available()


class DeviceLab(Lab):
    """It needs no installed program, and puts all workers on one card."""

    is_simulated = True

    def run(self, script, batch, micro=None, expect=0, resize=None, **spec):
        job = self.job({"simulated": self.is_simulated, **script}, batch, micro, gpusPerReplica=1, **spec)
        card = "" if self.is_simulated else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        variables = {"CUDA_VISIBLE_DEVICES": card, env.SHARE_GPUS: "1"}
        command = [*self._python, "-m", "steadystep_operator.cli.main", *run_command(job, self.output, resize)[1:]]
        return finish(start(command, env=variables), self.output, expect)


class GpuLab(DeviceLab):
    is_simulated = False


@pytest.fixture
def new_lab(tmp_path, request):
    numbers = itertools.count()

    def new_lab(*, framework=False):
        folder, worker = tmp_path / str(next(numbers)), FRAMEWORK_WORKER if framework else WORKER
        if HAS_GPU and request.node.get_closest_marker("gpu"):
            return GpuLab(folder, [sys.executable], worker)
        return DeviceLab(folder, request.getfixturevalue("python_with_frameworks" if framework else "python"), worker)

    return new_lab
