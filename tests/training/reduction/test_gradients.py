from collections import Counter

import pytest
import torch

from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

MODES = pytest.mark.parametrize("reproducibility", ["Rounding", "Bitwise"])


@MODES
@pytest.mark.parametrize("workers", [1, 3])
def test_a_short_last_step_has_a_full_gradient(lab, workers, reproducibility):
    sizes = {"global_batch_size": 8, "max_micro_batch_size": 2, "reproducibility": reproducibility}
    run = lab.run_without_agent(script("UnitGradient", 10), workers, epochs=1, **sizes)

    assert run.column("loss") == [0, -1]
    assert run.weights["weight"].item() == -2


def test_uneven_shares_weigh_every_sample_alike(lab):
    run = lab.run_without_agent(script("OwnWeight", 100), 3, global_batch_size=100, max_micro_batch_size=16, steps=1)

    passes = [[len(note["batch"]) for note in lab.notes("passes") if note["rank"] == rank] for rank in range(3)]
    assert [(sum(sizes), len(sizes)) for sizes in passes] == [(34, 3), (33, 3), (33, 3)]
    assert run.weights["weight"].flatten().tolist() == pytest.approx([-1 / 100] * 100, rel=1e-12)


@MODES
@pytest.mark.parametrize("workers", [1, 2])
def test_tokens_weigh_alike_across_ranks_and_passes(lab, workers, reproducibility):
    sizes = {"global_batch_size": 2, "max_micro_batch_size": 1, "reproducibility": reproducibility}
    run = lab.run_without_agent(script("TwoShards", 2), workers, steps=1, **sizes)

    assert run.column("loss") == [2.5]
    assert run.weights["weight"].item() == -2.5


@MODES
def test_workers_and_steps_without_a_target(lab, reproducibility):
    sparse = script("FewTargets", scheduler="cosine")
    sizes = {"global_batch_size": 5, "max_micro_batch_size": 1, "reproducibility": reproducibility}
    run = lab.run_without_agent(sparse, 3, epochs=2, **sizes)

    reference = plain_loop(sparse, batches_of(50, 5, epochs=2))
    assert None in reference.losses
    assert_same_experiment(run, reference)
    assert [line.get("skipped") for line in run.log] == [None if loss else "no-targets" for loss in reference.losses]
    assert run.text.count("had no target") == 1


@MODES
@pytest.mark.parametrize(("workers", "micro"), [(1, 12), (1, 4), (2, 2)])
def test_parameters_that_autograd_gives_one_gradient_count_it_once(lab, workers, micro, reproducibility):
    sizes = {"global_batch_size": 12, "max_micro_batch_size": micro, "reproducibility": reproducibility}
    run = lab.run_without_agent(script("SharedGradient", 48), workers, epochs=3, **sizes)

    assert_same_experiment(run, plain_loop(script("SharedGradient", 48), batches_of(48, 12, epochs=3)))


@MODES
def test_reentrant_activation_checkpointing(lab, reproducibility):
    run = lab.run(script("Recomputed"), 8, 2, duration={"steps": 9}, reproducibility=reproducibility, resize="3:3")

    assert_same_experiment(run, plain_loop(script("Recomputed"), batches_of(50, 8, steps=9)))


def test_an_overflow_on_one_rank_skips_the_update_on_all_and_the_scale_survives(lab):
    scaled = script("Half", 48, scheduler="cosine", run={"precision": "fp16"})
    overflowing = {**scaled, "mishaps": [mishap("overflow", 3, "forward", 1)]}
    job = {"duration": {"steps": 10}, "replicas": 2, "checkpoint": {"everySteps": 1, "keep": 10}}
    run = lab.run(overflowing, 24, resize="5:3", **job)

    def saved(step, part):
        return torch.load(run.output / f"checkpoints/step-{step:08d}/state.pt", weights_only=True)["parts"][part]

    assert [line.get("skipped") for line in run.log] == [None, None, "overflow"] + [None] * 7
    assert "Step 3 overflowed" in run.text
    assert [saved(step, "loss_scale")["scale"] for step in (2, 3, 10)] == [65536, 32768, 32768]
    reference = plain_loop(scaled, batches_of(48, 24, steps=10), skip={3})
    assert run.column("lr") == pytest.approx(reference.rates)
    assert lab.notes("steps")[-1]["next_rates"] == [pytest.approx(0)]
    torch.testing.assert_close(run.weights, reference.problem.model.state_dict(), rtol=0, atol=1e-3)


def test_bf16_follows_the_plain_loop_at_lower_precision(lab):
    run = lab.run_without_agent(script("Half"), 2, global_batch_size=10, steps=10, precision="bf16")

    reference = plain_loop(script("Half"), batches_of(50, 10, steps=10))
    assert_same_experiment(run, reference, tolerance=1e-2)
    assert run.column("loss") != pytest.approx(reference.losses, abs=1e-5)


def test_running_out_of_memory_halves_one_workers_micro_batch(lab):
    small = script(samples=64, on_rank={"1": {"fits": 4}})
    run = lab.run(small, 32, 16, duration={"steps": 4}, replicas=2)

    assert_same_experiment(run, plain_loop(small, batches_of(64, 32, steps=4)))
    sizes = Counter((note["rank"], len(note["batch"])) for note in lab.notes("passes"))
    assert sizes == {(0, 16): 4 + 2, (1, 4): 4 * 4}
    assert run.text.count("Out of memory in step 1") == 2


def test_running_out_of_memory_after_some_buckets_have_left(lab):
    wide = script("Wide", mishaps=[mishap("out of memory", 2, "first layer", 0)])
    run = lab.run_without_agent(wide, 2, global_batch_size=8, steps=3)

    assert "Out of memory in step 2" in run.text
    assert_same_experiment(run, plain_loop(wide, batches_of(50, 8, steps=3)))


@pytest.mark.parametrize(
    ("reproducibility", "fits", "advice"), [("Bitwise", 2, "maxMicroSize"), ("Rounding", 0, "fit")]
)
def test_running_out_of_memory_for_good_fails_the_job(lab, reproducibility, fits, advice):
    run = lab.run(script(fits=fits), 8, 4, duration={"steps": 2}, reproducibility=reproducibility, expect=2)

    assert "Out of memory" in run.text
    assert advice in run.text


def test_accumulation_adds_no_all_reduce(new_lab):
    counts = []
    for micro in (8, 1):
        lab = new_lab()
        lab.run_without_agent(script(count_sums=True), 2, global_batch_size=16, max_micro_batch_size=micro, steps=3)
        counts.append(len(lab.notes("sums")))

    assert counts == [2 * 3, 2 * 3]
