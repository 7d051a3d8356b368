"""What one card can show. `make test-gpu` runs these."""

import importlib.util
import os

import pytest
import torch

from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

pytestmark = pytest.mark.gpu

STEPS = {"duration": {"steps": 12}}
BATCHES = batches_of(48, 12, steps=12)
BITWISE = {**STEPS, "reproducibility": "Bitwise"}


def assert_on_the_device(lab):
    assert {note["device"] for note in lab.notes("steps")} == {"cuda"}


@pytest.mark.parametrize(
    ("problem", "precision", "tolerance"),
    [("Regression", "fp32", 1e-9), ("Half", "bf16", 2e-2), ("Half", "fp16", 2e-2)],
)
def test_a_grow_a_kill_a_checkpoint_and_a_resume(lab, problem, precision, tolerance):
    trained = script(problem, 48, run={"precision": precision}, mishaps=[mishap("SIGKILL", 5, "backward", 0)])
    paused = lab.run(trained, 12, 3, resize="3:2,8:0", backoffLimit=1, **STEPS)
    assert paused.checkpoints[-1] == 8
    run = lab.run(trained, 12, 3, **STEPS)

    assert run.column("worldSize")[2:4] == [1, 2]
    assert (lab.folder / "notes/mishap-0-0").exists()
    skipped = {line["step"] for line in run.log if "skipped" in line}
    assert_same_experiment(run, plain_loop(trained, BATCHES, skip=skipped), tolerance)
    assert "differ" not in paused.text + run.text
    assert_on_the_device(lab)


@pytest.mark.usefixtures("short_timeouts")
def test_a_frozen_peer(lab):
    trained = script("Regression", 48, mishaps=[mishap("SIGSTOP", 5, "backward", 2)])
    run = lab.run(trained, 12, 3, replicas=3, backoffLimit=1, **STEPS)

    assert run.column("worldSize")[3:5] == [3, 2]
    assert_same_experiment(run, plain_loop(trained, BATCHES))
    assert_on_the_device(lab)


def test_bitwise_with_clipping_ends_on_the_same_bytes_at_any_size(new_lab):
    trained, lab = script("Clipped", 48), new_lab()
    resized = lab.run(trained, 12, 2, resize="3:3,8:2", **BITWISE)

    assert resized.column("worldSize") == [1] * 3 + [3] * 5 + [2] * 4
    assert resized.weight_bytes == new_lab().run(trained, 12, 2, **BITWISE).weight_bytes
    assert_on_the_device(lab)


def test_a_sharded_optimizer_through_a_grow_a_kill_and_a_resume(new_lab):
    lab, job = new_lab(), {"sharding": "Optimizer", "backoffLimit": 1, **BITWISE}
    trained = script("Clipped", 48, mishaps=[mishap("SIGKILL", 5, "new weights", 0)])
    lab.run(trained, 12, 2, replicas=2, resize="2:3,8:0", **job)
    resumed = lab.run(trained, 12, 2, replicas=3, **job)

    assert (lab.folder / "notes/mishap-0-0").exists()
    assert resumed.weight_bytes == new_lab().run(script("Clipped", 48), 12, 2, **BITWISE).weight_bytes
    assert_on_the_device(lab)


def test_a_worker_that_runs_out_of_memory_redoes_the_step(lab):
    trained = script("Regression", 48, on_rank={"1": {"memory_for_samples": 4}})
    run = lab.run(trained, 12, replicas=2, **STEPS)

    assert "Out of memory in step 1, with a micro-batch of 6" in run.text
    assert_same_experiment(run, plain_loop(trained, BATCHES))
    assert_on_the_device(lab)


def test_a_compiled_model_through_a_resize(lab):
    # The simulated device would make torch.compile stand aside, so without a card this runs on the CPU.
    trained = script("Single", 48, compile="inductor" if torch.cuda.is_available() else "aot_eager", simulated=False)
    run = lab.run(trained, 12, resize="4:2", **STEPS)

    assert run.column("worldSize")[3:5] == [1, 2]
    assert_same_experiment(run, plain_loop(trained, BATCHES), 1e-3)
    assert {note["step"] for note in lab.notes("compiled")} == {None}, "it compiled only before its first step"


@pytest.mark.parametrize("framework", ["accelerate", "transformers", "lightning"])
def test_a_framework_through_a_grow_a_kill_and_a_resume(new_lab, framework):
    if not (os.environ.get("CI") or importlib.util.find_spec(framework)):
        pytest.skip(f"needs {framework}")
    own = {"scheduler": "cosine"} if framework == "lightning" else {}
    trained = script("FewTargets", 48, framework=framework, on_gpu=True, mishaps=[mishap("SIGKILL", 7, None, 1)], **own)
    lab, rate = new_lab(framework=True), {} if own else {"learningRate": {"schedule": "Constant", "peak": 0.1}}
    run = lab.run(trained, 12, 3, resize="3:2", resizeStrategy="Relaunch", backoffLimit=1, **STEPS, **rate)

    assert run.column("worldSize")[2:4] == [1, 2], run.text
    assert (lab.folder / "notes/mishap-0-1").exists()
    assert_same_experiment(run, plain_loop(trained, BATCHES))
    assert_on_the_device(lab)
