"""Runs jobs with `steadystep run`, and reads what they leave behind."""

import fcntl
import json
import os
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch

from steadystep.contract.timeouts import Timeouts

STEADYSTEP = str(Path(sys.executable).with_name("steadystep"))
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
# For tests that sit through a timeout. Any shorter, and a busy machine would pass for a frozen one.
SHORT_TIMEOUTS = Timeouts(heartbeat=0.25, silence=4)
_WARM = ("torch._dynamo", "psutil", "tqdm", "steadystep.relaunch.standby", "steadystep.training.run")


def warm_python(*modules):
    """A command that stands in for `python`, and has these modules imported beside the usual ones.

    All processes of one pytest run share its server, which ends with the lifeline that conftest.py holds.
    """
    shared = Path(os.environ["WARM_PYTHON_FOLDER"])
    folder = shared / str(zlib.crc32(repr(modules).encode()))
    with folder.with_suffix(".lock").open("w") as lock, (shared / "lifeline").open("rb") as lifeline:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            command = [sys.executable, "-P", Path(__file__).with_name("warm_python.py"), folder, *_WARM, *modules]
            variables = os.environ | ON_CPU | {"OMP_NUM_THREADS": "1"}
            with subprocess.Popen(command, stdin=lifeline, stdout=subprocess.PIPE, env=variables) as starter:
                for _ in ("light", "heavy"):
                    assert b"ready\n" in starter.stdout
    return [str(folder / "python")]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def job_file(folder, command, env=None, **spec):
    container = {
        "name": "trainer",
        "command": command,
        "env": [{"name": k, "value": v} for k, v in (env or {}).items()],
    }
    spec = {"gpusPerReplica": 0, "backoffLimit": 0, **spec, "template": {"spec": {"containers": [container]}}}
    job = {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "test"}, "spec": spec}
    path = Path(folder) / "job.yaml"
    path.write_text(json.dumps(job))
    return path


def run_command(job, output, resize=None):
    return [STEADYSTEP, "run", str(job), "--output", str(output), *(["--resize", resize] if resize else [])]


@dataclass
class Finished:
    output: Path
    code: int
    text: str

    @property
    def log(self):
        return read_log(self.output)

    def column(self, name):
        return [line[name] for line in self.log]

    @property
    def weights(self):
        return torch.load(self.output / "model.pt", weights_only=True)

    @property
    def weight_bytes(self):
        return b"".join(tensor.contiguous().numpy().tobytes() for tensor in self.weights.values())

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.output.glob("checkpoints/step-*"))


def read_log(output):
    path = Path(output) / "steps.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def start(command, *, cwd=None, env=None):
    variables = os.environ | ON_CPU | (env or {})
    return subprocess.Popen(
        command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, output, expect=0):
    try:
        text, _ = process.communicate(timeout=400)
    finally:
        process.kill()
        process.wait()
        process.stdout.close()  # or a timeout would also fail whichever test collects the garbage
    assert expect is None or process.returncode == expect, text
    return Finished(Path(output), process.returncode, text)
