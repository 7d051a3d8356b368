import ast
import difflib
import re
import sys
from pathlib import Path

import pytest
import torch
import yaml

from support.command_line import steadystep
from support.jobs import finish, job_file, run_command, start
from support.ports import free_port

ROOT = Path(__file__).parents[2]
MIGRATION = ROOT / "examples/migration"


@pytest.mark.parametrize("name", ["images", "language", "pretraining"])
def test_the_same_bytes_at_any_size_through_resizes_and_through_a_stop(name, tmp_path, python):
    example = ROOT / "examples" / name
    spec = yaml.safe_load((example / "job.yaml").read_text().replace("1e-2", "0.01"))["spec"]
    del spec["template"]

    def run(output, replicas, resize=None):
        job = job_file(tmp_path, [*python, str(example / "train.py")], **{**spec, "replicas": replicas})
        return finish(start([*python, *run_command(job, tmp_path / output, resize)]), tmp_path / output)

    def metrics(finished):
        return [ast.literal_eval(found) for found in re.findall(r"step \d+: (\{.*\})", finished.text)]

    # The first run is the example's job as it ships.
    alone = finish(start([*python, *run_command("job.yaml", tmp_path / "alone")], cwd=example), tmp_path / "alone")
    three, resized = run("three", 3), run("resized", 1, "7:3,15:2,29:4")
    run("stopped", 2, "17:0")
    resumed = run("stopped", 3)

    assert sorted(set(resized.column("worldSize"))) == [1, 2, 3, 4]
    for other in (three, resized, resumed):
        assert other.weight_bytes == alone.weight_bytes
        assert metrics(other) == metrics(alone)
        assert steadystep("compare", alone.output, other.output).code == 0
    learned = metrics(alone)[-1]
    assert learned["ema_accuracy"] > 0.6 if name == "images" else learned["loss"] < {"language": 3.2}.get(name, 3.5)
    if name == "pretraining":
        assert resized.column("sources") == [[21, 9]] * 40


def torchrun(python, script, folder):
    folder.mkdir()
    port = str(free_port())
    launcher = [*python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    process = start([*launcher, "--master-port", port, script], cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    return finish(process, folder / "output")


def test_one_script_under_python_torchrun_and_steadystep_run(tmp_path, python):
    plain = finish(start([sys.executable, MIGRATION / "train.py"], cwd=tmp_path), tmp_path / "output")
    launched = torchrun(python, MIGRATION / "train.py", tmp_path / "torchrun")
    command = [*python, *run_command("job.yaml", tmp_path / "local", "30:3")]
    local = finish(start(command, cwd=MIGRATION), tmp_path / "local")

    assert [run.log[-1]["worldSize"] for run in (plain, launched, local)] == [1, 2, 3]
    for other in (launched, local):
        assert steadystep("compare", plain.output, other.output).code == 0
        torch.testing.assert_close(other.weights, plain.weights, rtol=0, atol=1e-3)


def test_the_stock_script_runs(tmp_path, python):
    assert "step 80: loss" in torchrun(python, MIGRATION / "ddp.py", tmp_path / "stock").text


def test_the_guide_shows_the_true_diff():
    before, after = ((MIGRATION / name).read_text().splitlines() for name in ("ddp.py", "train.py"))
    diff = [line.rstrip() for line in difflib.unified_diff(before, after, n=99)][3:]

    assert "\n".join(diff) in (ROOT / "docs/your-script.md").read_text()
