import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from steadystep.contract.order import data_digest
from support.jobs import STEADYSTEP, finish, start
from support.training import Lab, batches_of, plain_loop, script

TRAINED = script("Awkward")


@pytest.fixture(scope="module")
def lab(tmp_path_factory, python):
    lab = Lab(tmp_path_factory.mktemp("run"), python)
    lab.run(TRAINED, 8, duration={"steps": 16}, checkpoint={"everySteps": 5})
    return lab


@pytest.fixture
def steadystep(python):
    return lambda *words, expect=0: finish(start([*python, STEADYSTEP, *map(str, words)]), ".", expect).text


@pytest.mark.parametrize("step", [1, 7, 16])
def test_samples_are_those_that_the_loss_saw(lab, steadystep, step):
    printed = steadystep("samples", lab.output, "--step", step)

    assert list(map(int, printed.splitlines())) == lab.notes("passes")[step - 1]["batch"]


def test_samples_under_a_batch_that_grows(steadystep, tmp_path):
    experiment = {"globalBatchSize": 4, "samples": 20, "steps": 9, "adaptive": {"maxGlobalBatchSize": 16}}
    (tmp_path / "run.json").write_text(json.dumps({"experiment": experiment}))
    first, second = batches_of(20, 20, epochs=2)
    steps = [(1, first[:4]), (1, first[4:]), (2, second[:8]), (2, second[8:19])]
    with (tmp_path / "steps.jsonl").open("w") as log:
        for step, (epoch, ids) in enumerate(steps, start=1):
            line = {"step": step, "epoch": epoch, "samples": len(ids), "dataDigest": data_digest(ids)}
            print(json.dumps(line | {"lr": 1, "loss": 1, "worldSize": 1, "time": 0}), file=log)

    assert list(map(int, steadystep("samples", tmp_path, "--step=4").split())) == second[8:19]


def test_samples_that_are_not_the_logs_are_not_printed(lab, steadystep, tmp_path):
    shutil.copy(lab.output / "steps.jsonl", tmp_path)
    run = json.loads((lab.output / "run.json").read_text())
    run["experiment"]["seed"] += 1
    (tmp_path / "run.json").write_text(json.dumps(run))

    assert steadystep("samples", tmp_path, "--step=2", expect=1).startswith("error: the log's dataDigest of step 2")
    assert "has no step 17; its last is 16" in steadystep("samples", lab.output, "--step=17", expect=2)


@pytest.mark.parametrize(("flags", "step"), [((), 16), (("--step=10",), 10)])
def test_an_export_loads_into_the_plain_model(lab, steadystep, tmp_path, flags, step):
    """This one has tied weights, and some that are not contiguous."""
    steadystep("export", lab.output, *flags, "--output", tmp_path / "model.safetensors")

    model = plain_loop(TRAINED, batches_of(50, 8, steps=step)).problem.model
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict(), rtol=0, atol=1e-9)


def test_an_export_that_cannot_be_made_says_why_and_leaves_no_file(lab, steadystep, tmp_path):
    damaged, file = shutil.copytree(lab.output, tmp_path / "damaged"), tmp_path / "model.safetensors"
    (damaged / "checkpoints/step-00000016/state.pt").write_bytes(b"")

    assert "no checkpoint of step 3, but of 10, 15, 16" in steadystep(
        "export", damaged, "--step=3", "-o", file, expect=2
    )
    assert "step-00000016 is damaged" in steadystep("export", damaged, "-o", file, expect=2)
    assert list(tmp_path.iterdir()) == [damaged]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, "belongs to the run") for name in ("model.pt", "run.json", "checkpoints/step-00000016/manifest.json")),
        ("../weights.PTH", "end it in .safetensors"),
    ],
)
def test_an_export_replaces_no_file_of_a_run_and_is_not_named_as_torchs(lab, steadystep, name, words):
    file = lab.output / name
    before = file.exists() and file.read_bytes()
    assert words in steadystep("export", lab.output, "-o", file, expect=2)
    assert (file.exists() and file.read_bytes()) == before


def test_an_export_goes_to_no_bucket(lab, steadystep):
    assert "--output: must be a local path" in steadystep("export", lab.output, "-o", "s3://runs/a", expect=2)
