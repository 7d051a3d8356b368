"""Each snippet of the recipes page, as a job that is resized and loses its main worker."""

import json
import re

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from support.apiserver import ROOT
from support.command_line import steadystep
from support.jobs import finish, job_file, run_command, start, warm_python

SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
STEPS = list(range(1, 11))
ASSUMED = """
import os, pathlib, signal, torch, steadystep
torch.manual_seed(0)
points = torch.randn(60, 4)
dataset, held_out = ([(one, int(one[0] > 0)) for one in part] for part in points.split(48))
pairs = [(one, -one) for one in points]
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
def loss_fn(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

def train_and_die_once(run, *arguments, train=steadystep.Run.train, **options):
    for step in train(run, *arguments, **options):
        if step.number == 5 and run.is_main and not os.path.exists("killed"):
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield step
steadystep.Run.train = train_and_die_once
"""
UNDER_ACCELERATE = """
from accelerate import Accelerator
from steadystep.integrations.accelerate import Run
from torch.utils.tensorboard import SummaryWriter

writer = steadystep.Tracker(lambda id, step: SummaryWriter(f"boards/{id}", purge_step=step))
accelerator = Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, optimizer)
run = Run(accelerator, model, optimizer, dataset)
for batch in run.batches():
    with accelerator.accumulate(model):
        if run.step == 5 and accelerator.is_main_process and not os.path.exists("killed"):
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        run.backward(loss_fn(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    writer.add_scalar("step", run.step, run.step)
"""
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture
def run_snippet(tmp_path, python):
    def run(word, python=python, **spec):
        (snippet,) = (one for one in SNIPPETS if word in one) if word else [UNDER_ACCELERATE]
        (tmp_path / "train.py").write_text(ASSUMED + snippet)
        folders = {"HOME": str(tmp_path), "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
        job = job_file(
            tmp_path, [*python, "train.py"], OFFLINE | folders, batch={"globalSize": 12}, duration={"steps": 10}, **spec
        )
        command = run_command(job, tmp_path / "output", "3:3,8:2")
        finished = finish(start([*python, *command], cwd=tmp_path), tmp_path / "output")
        assert finished.column("step") == STEPS
        assert (tmp_path / "killed").exists()
        return finished

    return run


def run_id(finished):
    return json.loads((finished.output / "run.json").read_text())["id"]


@pytest.mark.unit
def test_each_is_short_and_has_a_test():
    assert len(SNIPPETS) == 9
    assert max(len(one.splitlines()) for one in SNIPPETS) <= 10


def test_metrics(run_snippet):
    assert all(0 <= metrics["accuracy"] <= 1 for metrics in run_snippet("accuracy").column("metrics"))


def test_the_best_checkpoint(run_snippet, tmp_path):
    outcome = steadystep("export", run_snippet("keep_best").output, "--best", "--output", tmp_path / "best.safetensors")
    assert re.search("Wrote the weights after step [48] ", outcome.out)


def test_a_plateau_scheduler(run_snippet):
    assert len((run_snippet("plateau").output / "evaluations.jsonl").read_text().splitlines()) == 5


def test_several_optimizers(run_snippet):
    assert run_snippet("Muon").column("lr") == [0.02] * 10


def test_adapters(run_snippet, tmp_path):
    run_snippet("peft", warm_python("peft"))
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_in_batch_negatives(run_snippet):
    losses = run_snippet("encode=").column("loss")
    assert losses[-1] < losses[0]


def test_tensorboard(run_snippet, tmp_path):
    run = run_snippet("SummaryWriter")
    events = EventAccumulator(str(tmp_path / "boards" / run_id(run)), {"tensors": 0}).Reload().Tensors("loss")
    assert [event.step for event in events] == STEPS
    assert [event.tensor_proto.float_val[0] for event in events] == pytest.approx(run.column("loss"))


def test_tensorboard_under_relaunch(run_snippet, tmp_path, python_with_frameworks):
    run = run_snippet(None, python_with_frameworks, resizeStrategy="Relaunch")
    events = EventAccumulator(str(tmp_path / "boards" / run_id(run)), {"tensors": 0}).Reload().Tensors("step")
    assert [event.step for event in events] == STEPS


def test_wandb(run_snippet, tmp_path):
    run = run_snippet("wandb")
    assert [path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")] == [f"run-{run_id(run)}.wandb"] * 2


def test_mlflow(run_snippet, tmp_path):
    run_snippet("mlflow")
    (points,) = tmp_path.glob("mlruns/*/*/metrics/loss")
    assert [int(line.split()[2]) for line in points.read_text().splitlines()] == STEPS
