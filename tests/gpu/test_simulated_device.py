"""What only the simulated device can show: where the host waits, and what is asked of CUDA and NCCL."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script
from training import problems

STEPS = {"duration": {"steps": 8}}


@pytest.mark.parametrize(
    ("mistake", "error"),
    [("there + torch.ones(2)", "same device"), ("there.numpy()", "can't convert"), ("there.sum().item()", None)],
)
def test_the_device_notices_mistakes(python, tmp_path, mistake, error):
    (tmp_path / "script.py").write_text(
        "import simulated_device, torch\nsimulated_device.install()\nthere = torch.ones(2, device='cuda')\n"
        f"{mistake}\nprint(simulated_device.waits)"
    )
    variables = {"PYTHONPATH": str(Path(problems.__file__).parent)}
    done = subprocess.run([*python, tmp_path / "script.py"], env=variables, capture_output=True, text=True)

    assert error in done.stderr if error else done.stdout == "['<module>']\n"


@pytest.mark.parametrize(
    ("reproducibility", "precision", "more"), [("Rounding", "fp32", 0), ("Bitwise", "bf16", 0), ("Rounding", "fp16", 2)]
)
def test_a_step_waits_for_the_device_once(lab, reproducibility, precision, more):
    """torch's loss scaler adds its own: to see whether it overflowed, and to read the scale."""
    trained = script("Resident", 48, run={"precision": precision})
    lab.run(trained, 12, 3, replicas=2, reproducibility=reproducibility, **STEPS)

    for note in lab.notes("steps"):
        assert note["step"] < 3 or len(note["waits"]) == 1 + more, note


def test_measuring_the_noise_does_not_wait_for_each_parameter(lab):
    lab.run(script("ResidentAndFused", 48), 12, 3, duration={"steps": 32})

    assert len(lab.notes("steps")[-1]["waits"]) == 4, "the usual one, the optimizer's counts, the passes and their sum"


@pytest.mark.parametrize("framework", [None, "accelerate"])
def test_a_steps_time_is_the_devices(new_lab, framework):
    lab = new_lab(framework=bool(framework))
    trained = script("Resident", 48, framework=framework, on_gpu=True, device_seconds=0.05)
    run = lab.run(trained, 12, duration={"steps": 12}, resizeStrategy="Relaunch" if framework else "InPlace")

    saved = torch.load(run.output / "checkpoints/step-00000012/state.pt", weights_only=True)
    (timing,) = next(iter(json.loads(saved["stopwatch"]["timings"]).values()))
    assert timing["passSeconds"] >= 0.05


def test_nccl_is_set_up_to_outlive_its_peers(lab, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun has it
    lab.run(script("Resident", 48), 12, replicas=2, resize="4:1", **STEPS)

    last = lab.notes("steps")[-1]
    emptied, made, aborted = last["calls"]
    assert emptied["call"] == "empty_cache"
    assert made["blocking"] == 0
    wanted = {"ASYNC_ERROR_HANDLING": "2", "DUMP_ON_TIMEOUT": "0", "WAIT_TIMEOUT_DUMP_MILSEC": "0"}
    assert {name: made["env"][f"TORCH_NCCL_{name}"] for name in wanted} == wanted
    assert made["env"]["NCCL_RUNTIME_CONNECT"] == "0"
    assert aborted == {"call": "abort", "on_main_thread": False}
    assert last["error_handling"] == "1", "the script's own groups keep what they were given"


def test_a_sum_that_was_aborted_is_not_applied(lab):
    trained = script("Regression", 48, mishaps=[mishap("fail the collective", 4, "forward", 1)])
    run = lab.run(trained, 12, replicas=2, verification="Disabled", **STEPS)

    assert (lab.folder / "notes/mishap-0-1").exists()
    assert_same_experiment(run, plain_loop(trained, batches_of(48, 12, steps=8)))


def test_a_checkpoint_pins_no_memory(lab):
    run = lab.run(script("Wide", 48), 12, duration={"steps": 3}, checkpoint={"everySteps": 1})

    assert run.checkpoints[-1] == 3
    assert lab.notes("steps")[-1]["pinned"] < 2**10, "only the figures that a step reads"


@pytest.mark.usefixtures("short_timeouts")
def test_a_relaunch_saves_only_once_the_last_update_has_ended_on_the_device(new_lab):
    lab, frozen = new_lab(framework=True), [mishap("SIGSTOP", 4, None, 1)]
    trained = script("Regression", 48, framework="accelerate", on_gpu=True, mishaps=frozen, slow_update=[3, 7])
    run = lab.run(trained, 12, replicas=2, resizeStrategy="Relaunch", backoffLimit=1, **STEPS)

    assert {"step": 3, "busy": False} in [{key: note[key] for key in ("step", "busy")} for note in lab.notes("copied")]
    assert not any(note["busy"] for note in lab.notes("copied"))
    assert_same_experiment(run, plain_loop(trained, batches_of(48, 12, steps=8)))
