"""The gradient noise scale, on problems where it is known in closed form."""

import pytest

from steadystep.contract.goodput.noise import NoiseScale
from steadystep.training.storage.checkpoints import read_checkpoint
from support.training import script
from training.problems import KnownNoise

BATCH, SIGNAL, NOISE = 101, KnownNoise.mean**2, KnownNoise.spread**2
PLAIN = float(NOISE.sum() / SIGNAL.sum())
SECOND_MOMENT = SIGNAL + NOISE / BATCH
UNDER_ADAM = float((NOISE / SECOND_MOMENT).sum() / (SIGNAL / SECOND_MOMENT).sum())
BY_TOKEN = PLAIN * (1 + 4 + 9 + 16) / 4 / 2.5**2  # a sample weighs 1 to 4 tokens
SHARDED = {"replicas": 3, "micro": 21, "sharding": "Optimizer"}


def estimate(run):
    noise = NoiseScale()
    noise.load_state_dict(read_checkpoint(max(run.output.glob("checkpoints/step-*")))[1]["noise"])
    return noise.value


@pytest.mark.parametrize(
    ("problem", "options", "spec", "truth"),
    [
        pytest.param("KnownNoise", {}, {}, PLAIN, id="one pass"),
        pytest.param("KnownNoise", {}, {"micro": 30}, PLAIN, id="accumulation"),
        pytest.param("KnownNoise", {}, {"replicas": 3, "micro": 33}, PLAIN, id="three unequal shares"),
        pytest.param("KnownNoise", {}, {"micro": 60, "reproducibility": "Bitwise"}, PLAIN, id="Bitwise"),
        pytest.param("KnownNoiseInHalf", {"run": {"precision": "fp16"}}, {}, PLAIN, id="loss scaling"),
        pytest.param("KnownNoiseUnderAdam", {}, {}, UNDER_ADAM, id="Adam"),
        pytest.param("KnownNoiseUnderAdam", {}, SHARDED, UNDER_ADAM, id="Adam, sharded"),
        pytest.param("KnownNoiseByToken", {}, SHARDED | {"reproducibility": "Bitwise"}, BY_TOKEN, id="sharded Bitwise"),
        pytest.param("KnownNoiseByToken", {}, {}, BY_TOKEN, id="token weights"),
    ],
)
def test_the_estimate_is_within_a_tenth(lab, problem, options, spec, truth):
    found = estimate(lab.run(script(problem, 100 * BATCH, **options), BATCH, duration={"steps": 640}, **spec))
    print(f"estimate {found:.2f}, truth {truth:.2f}")
    assert found == pytest.approx(truth, rel=0.1)


def test_it_passes_to_a_joiner_and_through_a_checkpoint(new_lab):
    """Under Bitwise the passes are the same at any size, so the estimate must be too."""
    spec = {"duration": {"steps": 140}, "reproducibility": "Bitwise"}
    steady, moved, problem = new_lab(), new_lab(), script("KnownNoise", 2000)
    moved.run(problem, BATCH, 30, resize="40:2,80:0", **spec)
    assert estimate(moved.run(problem, BATCH, 30, **spec)) == pytest.approx(
        estimate(steady.run(problem, BATCH, 30, **spec))
    )


def test_a_lone_pass_is_not_split_where_that_would_change_the_result(lab):
    run = lab.run(script("KnownNoise", 20 * BATCH), BATCH, BATCH, duration={"steps": 140}, reproducibility="Bitwise")
    assert {len(note["batch"]) for note in lab.notes("passes")} == {BATCH}
    assert estimate(run) is None
