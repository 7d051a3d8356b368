import json

import pytest

from support.jobs import finish, job_file, run_command, start
from support.training import FRAMEWORK_WORKER, Lab, assert_same_experiment, batches_of, mishap, plain_loop, script

RELAUNCH = {"resizeStrategy": "Relaunch"}
SCRIPT = """
import json, os, sys
import library, own
import torch
import steadystep

figures = [sys.argv[1], os.environ["DERIVED"], own.WORLD_SIZE, os.environ["STEADYSTEP_ACCELERATE_TOTAL_STEPS"]]
if os.environ["RANK"] == "0":
    print("launch", json.dumps([*figures, library.IMPORTED_BY != os.getpid()]))
assert os.path.isabs(__file__)
log = open("launches.txt", "a")  # never closed
log.write(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
run = steadystep.Run(model, torch.optim.Adam(model.parameters()), torch.randn(30, 2), loader_workers=0)
for step in run.train(lambda model, batch: model(batch).square().mean()):
    pass
"""


@pytest.fixture
def project(tmp_path, python):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/library.py").write_text("import os\nIMPORTED_BY = os.getpid()\n")
    (tmp_path / "own.py").write_text("import os\nWORLD_SIZE = os.environ['WORLD_SIZE']\n")
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(command, output, resize=None, expect=0):
        env = {"DERIVED": "nodes=$(STEADYSTEP_NUM_NODES)", "PYTHONPATH": str(tmp_path / "site")}
        spec = {"batch": {"globalSize": 6, "maxMicroSize": 3}, "duration": {"steps": 9}, "reproducibility": "Bitwise"}
        job = job_file(tmp_path, command, env, **spec, **RELAUNCH)
        process = start([*python, *run_command(job, tmp_path / output, resize)], cwd=tmp_path)
        return finish(process, tmp_path / output, expect)

    return run


def launches(run):
    return [json.loads(line[7:]) for line in run.text.splitlines() if line.startswith("launch ")]


def test_each_launch_has_fresh_figures_and_only_a_shell_pays_for_imports_again(project, tmp_path):
    argument = "$(STEADYSTEP_ACCUMULATION_STEPS)"
    warm = project(["python", "train.py", argument], "warm", "3:2,6:1")
    assert (tmp_path / "launches.txt").read_text() == "1221"
    cold = project(["sh", "-c", f"python train.py {argument} && echo all done"], "cold", "3:1")

    alone, pair = ["2", "nodes=1", "1", "9"], ["1", "nodes=2", "2", "18"]
    assert launches(warm) == [[*alone, True], [*pair, True], [*alone, True]]
    assert launches(cold) == [[*alone, False]] * 2
    assert cold.text.count("all done") == 1
    assert warm.column("worldSize") == [1, 1, 1, 2, 2, 2, 1, 1, 1]
    assert warm.weight_bytes == cold.weight_bytes


def test_a_script_with_nothing_of_ours_is_pointed_to_recreate(project):
    assert "set resizeStrategy to Recreate" in project(["true"], "output", expect=2).text


@pytest.mark.usefixtures("short_timeouts")
def test_a_killed_and_a_frozen_peer_cost_no_step_and_no_retry_but_a_bug_fails_the_job(tmp_path, python_with_frameworks):
    lab = Lab(tmp_path, python_with_frameworks, FRAMEWORK_WORKER)
    mishaps = [mishap("SIGKILL", 4, None, 0), mishap("SIGSTOP", 8, None, 1), mishap("raise", 12, None, 1)]
    problem = script(framework="accelerate", scheduler="cosine", mishaps=mishaps)
    spec = {**RELAUNCH, "duration": {"steps": 14}, "minReplicas": 2, "replicas": 2, "checkpoint": {"everySteps": 11}}

    failed = lab.run(problem, 9, 4, expect=1, **spec)
    assert [note["step"] for note in lab.notes("steps") if note["rank"] == 0] == list(range(1, 12))
    assert "ZeroDivisionError: the script's own fault" in failed.text.partition("Failed:")[2]
    assert "Connection" not in failed.text.partition("Failed:")[2]
    assert len({note["parent"] for note in lab.notes("started")}) == 4, "only the two that were hit were replaced"

    finished = lab.run(problem, 9, 4, **spec | {"minReplicas": 1, "replicas": 1})
    assert_same_experiment(finished, plain_loop(problem, batches_of(50, 9, steps=14)))
