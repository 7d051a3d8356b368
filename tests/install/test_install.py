"""Steadystep as a user installs it: with pip, into a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]

JOB = """
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata: {name: installed}
spec:
  gpusPerReplica: 0
  batch: {globalSize: 8}
  duration: {steps: 6}
"""


def run(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_", "VIRTUAL_ENV"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository with the working tree in one commit."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    settings = ("-c", "user.name=Test", "-c", "user.email=test@example.test", "-c", "commit.gpgsign=false")
    run("git", *settings, "commit", "--no-verify", "--message=Snapshot", cwd=folder)
    return folder


@pytest.fixture(params=["wheel", "git"])
def requirement(request, repository, tmp_path):
    if request.param == "git":
        return f"steadystep[trainer] @ git+file://localhost{repository}"  # older pips insist on a host
    # By way of the source distribution, so that is tested too.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    return f"{wheel}[trainer]"


@pytest.fixture
def environment(tmp_path):
    """A new one that borrows our libraries, to spare a download of torch, but not Steadystep or the operator's."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        withheld = ("steadystep", "kopf", "kubernetes", "prometheus", "aiohttp", "__pycache__")
        if not any(word in entry.name for word in withheld):
            (packages / entry.name).symlink_to(entry)
    return folder


def test_the_installed_command_trains_and_resizes(requirement, environment, tmp_path):
    python = environment / "bin/python"
    run(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", requirement, cwd=tmp_path)
    location = run(python, "-c", "import steadystep; print(steadystep.__file__)", cwd=tmp_path)
    assert location.startswith(str(environment))

    (tmp_path / "job.yaml").write_text(JOB)
    run(environment / "bin/steadystep", "run", "job.yaml", "--output", "out", "--resize", "2:2,4:1", cwd=tmp_path)
    steps = [json.loads(line) for line in (tmp_path / "out/steps.jsonl").read_text().splitlines()]
    assert [step["worldSize"] for step in steps] == [1, 1, 2, 2, 1, 1]
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert (tmp_path / "out/model.pt").exists()
