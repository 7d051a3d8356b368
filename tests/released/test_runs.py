"""A run that a release began is finished by today's code, and its script sees the same env."""

import os
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from released.releases import TODAY
from released.script_jobs import env_seen, run_job, script_command
from support.jobs import Finished

BATCH = {"globalSize": 24, "maxMicroSize": 8}
COSINE = {"schedule": "Cosine", "peak": 0.01, "final": 0.001, "warmupSteps": 4}
ADAPTIVE = {"globalSize": 4, "balance": False, "adaptive": {"maxGlobalSize": 8}}

# Each has the size at which it begins, the step at which it stops (within an epoch), and its job.
CASES = {
    "Rounding": (1, 13, {"replicas": 2, "batch": BATCH, "duration": {"epochs": 3}, "env": {"OWN_SCHEDULER": "1"}}),
    "Bitwise": (
        1,
        13,
        {
            "replicas": 2,
            "batch": BATCH,
            "data": {"samples": 203, "seed": 7},
            "duration": {"epochs": 3},
            "learningRate": COSINE,
            "reproducibility": "Bitwise",
            "env": {"DROPOUT": "0.2"},
        },
    ),
    # The choice of a batch goes by measured times. Steps that mostly wait leave no doubt, so every run chooses alike.
    "adaptive": (
        2,
        53,
        {
            "replicas": 2,
            "batch": ADAPTIVE,
            "duration": {"steps": 130},
            "learningRate": COSINE,
            "env": {"SECONDS_A_STEP": "0.01"},
        },
    ),
    "Accelerate": (
        1,
        13,
        {
            "replicas": 1,
            "batch": BATCH,
            "duration": {"epochs": 3},
            "learningRate": COSINE,
            "resizeStrategy": "Relaunch",
            "env": {"ACCELERATE": "1"},
        },
    ),
}


@dataclass(frozen=True)
class Runs:
    case: str
    whole: Finished  # by the release, without a stop
    begun: list[dict]  # the log that the release left when it stopped
    finished: Finished  # from there, by today's code


@pytest.fixture(scope="module", params=CASES)
def runs(request, release, python, tmp_path_factory):
    first_size, stop, spec = CASES[request.param]
    folder, command = tmp_path_factory.mktemp("runs"), script_command(python)
    whole = run_job(release, folder / "whole", command, **spec)
    begun = run_job(release, folder / "stopped", command, f"--resize={stop}:0", **spec | {"replicas": first_size})
    assert begun.checkpoints == [stop] == [len(begun.log)]
    env_seen(release, begun.output, 0)
    return Runs(request.param, whole, begun.log, run_job(TODAY, begun.output, command, **spec))


def test_todays_code_finishes_the_same_experiment(runs):
    whole, finished, stop = runs.whole, runs.finished, len(runs.begun)
    assert finished.log[:stop] == runs.begun, "it went on from the checkpoint, and did no step again"
    assert "warning" not in finished.text
    for column in ("step", "epoch", "samples", "dataDigest"):
        assert finished.column(column) == whole.column(column)
    assert whole.log[-1].keys() <= finished.log[-1].keys()

    # An adaptive rate follows from sums of gradients, which may round differently.
    assert finished.column("lr") == pytest.approx(whole.column("lr"), rel=1e-5 if runs.case == "adaptive" else 0, abs=0)
    torch.testing.assert_close(finished.weights, whole.weights, rtol=0, atol=1e-5)
    if runs.case == "Bitwise":
        assert finished.weight_bytes == whole.weight_bytes
        assert (finished.output / "completed.json").read_text() == (whole.output / "completed.json").read_text()
    if runs.case == "adaptive":
        assert runs.begun[-1]["progress"] > stop, "the batch had grown before the stop"


def public(variables, output):
    """Those that Steadystep set for the script, with the values that differ in every run blanked."""
    blanked = dict.fromkeys(variables.keys() & {"MASTER_PORT", "PET_MASTER_PORT", "TORCHELASTIC_RUN_ID"}, "")
    return {
        name: value.replace(str(output), "OUTPUT")
        for name, value in (variables | blanked).items()
        if not name.startswith(("STEADYSTEP_INTERNAL_", "PYTEST_", "PYTHONPATH")) and value != os.environ.get(name)
    }


def test_a_script_sees_the_same_env(runs, release):
    rank = runs.whole.log[-1]["worldSize"] - 1
    before = public(env_seen(release, runs.whole.output, rank), runs.whole.output)
    now = public(env_seen(TODAY, runs.finished.output, rank), runs.finished.output)
    assert "STEADYSTEP_GLOBAL_BATCH_SIZE" in before
    assert before.items() <= now.items()


def test_a_command_under_recreate_sees_the_same_env(release, tmp_path):
    def seen(tree, output):
        spec = {"batch": BATCH, "duration": {"steps": 9}, "learningRate": COSINE, "resizeStrategy": "Recreate"}
        run_job(tree, output, ["sh", "-c", 'env -0 >"$STEADYSTEP_OUTPUT_DIR/env-$RANK"'], replicas=2, **spec)
        return public(dict(one.split("=", 1) for one in (output / "env-1").read_text().split("\0")[:-1]), output)

    before, now = seen(release, tmp_path / "before"), seen(TODAY, tmp_path / "now")
    assert "PET_NNODES" in before
    assert before.items() <= now.items()


def test_its_finished_run_can_be_extended_branched_and_exported(release, python, tmp_path):
    command, old = script_command(python), tmp_path / "old"
    spec = CASES["Bitwise"][2] | {"learningRate": {"schedule": "Constant", "peak": 0.01}, "replicas": 1}
    weights = run_job(release, old, command, **spec | {"duration": {"epochs": 1}}).weights
    long = run_job(release, tmp_path / "long", command, **spec)

    TODAY.steadystep("export", old, "--output", tmp_path / "model.safetensors")
    branched = run_job(TODAY, tmp_path / "branch", command, startFrom={"path": str(old)}, **spec)
    extended = run_job(TODAY, old, command, **spec)

    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), weights, rtol=0, atol=0)
    assert branched.weight_bytes == extended.weight_bytes == long.weight_bytes
    assert branched.column("loss") == extended.column("loss") == long.column("loss")
