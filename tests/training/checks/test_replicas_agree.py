import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.training.base.checksums import checksum
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

JOB = {"duration": {"steps": 20}, "replicas": 3, "checkpoint": {"everySteps": 6}}


@pytest.mark.unit
@settings(derandomize=True, deadline=None)
@given(st.integers(1, 30_000), st.sampled_from([torch.float64, torch.float32, torch.bfloat16]), st.data())
def test_any_flipped_bit_changes_a_checksum(length, dtype, data):
    tensor = torch.randn(length + 1, generator=torch.Generator().manual_seed(length)).to(dtype)[1:]
    before = checksum([torch.ones(3), tensor])
    assert checksum([torch.ones(3), -tensor]) != before
    assert checksum([torch.ones(3), tensor.clone()]) == before
    tensor.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksum([torch.ones(3), tensor]) != before


def test_flipped_bits_are_named_and_leave_an_undisturbed_runs_bytes(new_lab):
    """Before the first checkpoint, in the body before one, on the main worker, and after the last step."""
    flips = [
        mishap("flip weight 0", 3, "forward", 1),
        mishap("flip moment", 12, "body", 2),
        mishap("flip weight 30", 15, "body", 0),
        mishap("flip weight", 20, "body", 1),
    ]
    job = {**JOB, "reproducibility": "Bitwise"}
    undisturbed = new_lab().run(script("Noisy"), 12, 4, **job)
    run = new_lab().run(script("Noisy", mishaps=flips), 12, 4, **job)

    assert "After step 2, 0.weight on worker 1 differs from the others'" in run.text
    assert "After step 12, the optimizer's exp_avg of 0.weight on worker 2 differs" in run.text
    assert "After step 15, 0.weight on worker 0 differs" in run.text
    assert "After step 20, 0.weight on worker 1 differs" in run.text
    assert run.weight_bytes == undisturbed.weight_bytes
    for column in ("step", "loss", "lr", "dataDigest"):
        assert run.column(column) == undisturbed.column(column)
    assert "retry" not in run.text


def test_a_large_state_is_compared_in_parts_and_the_steps_since_the_fault_are_undone(lab):
    flipped = script("WideWithMomentum", mishaps=[mishap("flip weight 50", 3, "body", 1)])
    run = lab.run_without_agent(flipped, 2, global_batch_size=8, steps=8)

    assert "0.weight differs between worker 0 and worker 1" in run.text
    assert [note["step"] for note in lab.notes("steps") if note["rank"] == 0].count(4) == 2
    assert_same_experiment(run, plain_loop(flipped, batches_of(50, 8, steps=8)))


def test_a_script_that_changes_the_weights_on_one_worker_fails_and_is_told_why(lab):
    run = lab.run(script(mishaps=[mishap("clamp", 8, "body", 0, always=True)]), 8, backoffLimit=6, expect=2, **JOB)

    assert "the script itself causes it" in run.text
    assert run.checkpoints == [6]
    assert not (run.output / "model.pt").exists()


@pytest.mark.parametrize(("verification", "warnings"), [("Warn", 1), ("Disabled", 0)])
def test_only_enforce_goes_back(lab, verification, warnings):
    clamping = script(mishaps=[mishap("clamp", 8, "body", 0, always=True)], run={"verification": verification})
    run = lab.run(clamping, 8, **JOB)

    assert run.text.count("differs from the others'") == warnings
    assert len(lab.notes("steps")) == 3 * 20
    assert bool(lab.notes("probes")) == bool(warnings)


def test_mixed_hardware_may_round_differently_but_no_more(lab):
    mishaps = [mishap("flip weight 1", 3, "body", 1), mishap("flip weight 62", 9, "body", 1)]
    run = lab.run(script(mishaps=mishaps, on_rank={"1": {"other_hardware": True}}), 8, **JOB)

    assert run.text.count("differs from the others'") == run.text.count("After step 9, 0.weight on worker 1") == 1, (
        run.text
    )
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=20)))
