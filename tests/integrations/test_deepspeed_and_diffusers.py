"""The two examples, resized, against a plain torch loop."""

from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from support.jobs import finish, start
from support.training import Lab

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


@pytest.fixture
def python(python_with_frameworks):
    return python_with_frameworks


@pytest.fixture
def lab(tmp_path, python):
    return Lab(tmp_path, python, str(HERE / "watched_example.py"))


@pytest.fixture
def plain_loop(tmp_path, python):
    def run(name):
        command = [*python, HERE / "plain_examples.py", name, tmp_path / "plain.pt"]
        finish(start(command, env={"PYTHONPATH": str(HERE.parent)}), tmp_path)
        return torch.load(tmp_path / "plain.pt", weights_only=True)

    return run


def shipped_job(name):
    """As `Lab.run` takes it."""
    spec = yaml.safe_load((EXAMPLES / name / "job.yaml").read_text().replace("1e-2", "0.01"))["spec"]
    del spec["template"]
    return spec | {"batch": spec["batch"]["globalSize"], "micro": spec["batch"]["maxMicroSize"]}


def test_deepspeed_with_zero_is_killed_on_two_workers_and_resumes_on_three(lab, plain_loop):
    job = shipped_job("deepspeed") | {"duration": {"steps": 30}}
    script = {"command": [str(EXAMPLES / "deepspeed/train.py"), "--save-every=10"]}

    lab.run(script | {"killed_in_update": 13}, expect=1, **job)
    finished = lab.run(script, **job | {"replicas": 3})

    plain, (sizes, rates) = plain_loop("deepspeed"), zip(*lab.notes("updates"), strict=True)
    assert list(sizes) == [2] * 13 + [3] * 20
    assert rates == pytest.approx(plain["rates"][:13] + plain["rates"][10:], rel=1e-12, abs=0)
    torch.testing.assert_close(finished.weights, plain["weights"], rtol=0, atol=1e-5)
    assert plain["losses"][-1] < 0.7 * plain["losses"][0]


def test_an_overflow_does_not_hold_deepspeeds_schedule_up(tmp_path, python):
    lab = Lab(tmp_path, python, str(HERE / "overflowing_engine.py"))
    rate = {"schedule": "WarmupStableDecay", "peak": 0.4, "warmupSteps": 4, "decaySteps": 2}
    lab.run({}, 2, 1, resizeStrategy="Recreate", duration={"steps": 8}, learningRate=rate)

    steps = lab.notes("steps")
    assert [step["applied"] for step in steps] == [True, True, False, *[True] * 5]
    planned = [0, 0.1, 0.2, 0.3, 0.4, 0.4, 0.4, 0.2]
    assert [step["rates"] for step in steps] == [pytest.approx([rate, rate / 2]) for rate in planned]


def test_diffusers_and_its_ema_through_two_resizes(lab, plain_loop):
    """In float64, since AdamW magnifies the rounding of gradients that are almost 0."""
    script = {"command": [str(EXAMPLES / "diffusers/train.py")], "dtype": "float64"}

    finished = lab.run(script, resize="8:3,18:2", **shipped_job("diffusers"))  # within an epoch, and at the end of one

    plain, (sizes, rates) = plain_loop("diffusers"), zip(*lab.notes("updates"), strict=True)
    assert list(sizes) == [1] * 8 + [3] * 10 + [2] * 6
    assert rates == pytest.approx(plain["rates"], rel=1e-12, abs=0)
    assert finished.column("loss") == pytest.approx(plain["losses"], abs=1e-9)
    torch.testing.assert_close(finished.weights, plain["weights"], rtol=0, atol=1e-9)
    ema = load_file(lab.output / "pipeline/unet/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(ema, plain["ema"], rtol=0, atol=1e-9)
    assert plain["losses"][-1] < 0.7 * plain["losses"][0]
    assert "steadystep: warning" not in finished.text
