import random
from collections import Counter

import pytest
import torch

from support.training import assert_same_experiment, batches_of, cosine, plain_loop, script


def test_resizing_changes_nothing_and_restarts_nobody(lab):
    rate = {"schedule": "Cosine", "peak": 0.02, "warmupSteps": 5}
    run = lab.run(
        script(watch=True, run={"loader_workers": 1}),
        12,
        4,
        duration={"steps": 40},
        learningRate=rate,
        resize="7:3,15:2,26:4",
    )

    assert_same_experiment(run, plain_loop(script(), batches_of(50, 12, steps=40), cosine(0.02, 40, 5)))
    assert run.column("worldSize") == [1] * 7 + [3] * 8 + [2] * 11 + [4] * 14
    steps = lab.notes("steps")
    assert sorted(Counter(note["pid"] for note in steps).values()) == [8, 14, 14, 33, 40]
    assert [note["step"] for note in steps if note["is_main"]] == list(range(1, 41))
    assert len({(note["pid"], *note["children"]) for note in steps}) == 5, "loader processes outlive a resize"
    assert all(note["children"] for note in steps)
    assert {address.removeprefix("::ffff:") for note in steps for address in note["addresses"]} == {"127.0.0.1"}
    assert [note["saved"] for note in lab.notes("after")] == [True] * 4, "the leaver runs no code below the loop"


def test_replicas_with_several_workers(lab):
    run = lab.run(script(), 10, 2, duration={"epochs": 2}, gpusPerReplica=2, resize="3:2,7:1")

    assert_same_experiment(run, plain_loop(script(), batches_of(50, 10, epochs=2)))
    assert run.column("worldSize") == [2] * 3 + [4] * 4 + [2] * 3
    assert "no GPU was found" in run.text


def test_more_workers_than_samples(lab):
    run = lab.run(script(samples=5), 2, duration={"epochs": 2}, replicas=3)

    assert_same_experiment(run, plain_loop(script(samples=5), batches_of(5, 2, epochs=2)))


def test_a_shrink_in_the_middle_of_an_epoch_neither_repeats_nor_drops_samples(lab):
    run = lab.run(script(samples=100), 16, duration={"epochs": 2}, replicas=4, resize="4:3")

    assert run.column("samples") == [16, 16, 16, 16, 16, 16, 4] * 2
    seen = [index for note in lab.notes("passes") for index in note["batch"]]
    assert sorted(seen[:100]) == sorted(seen[100:]) == list(range(100))
    assert_same_experiment(run, plain_loop(script(samples=100), batches_of(100, 16, epochs=2)))


def test_accumulation_follows_the_size(lab):
    run = lab.run(script(samples=960), 48, 8, duration={"epochs": 1}, replicas=2, resize="10:6")

    passes = lab.notes("passes")
    assert len(run.log) == 20
    assert {len(note["batch"]) for note in passes} == {8}
    assert sorted(Counter(note["pid"] for note in passes).values()) == [10] * 4 + [3 * 10 + 10] * 2


@pytest.mark.parametrize(("reproducibility", "scheduler"), [("Rounding", "one_cycle"), ("Bitwise", "sequential")])
def test_an_awkward_model_with_extra_state_through_resizes_and_a_pause(lab, reproducibility, scheduler):
    awkward = script("Awkward", 45, scheduler=scheduler)
    job = {"duration": {"epochs": 4}, "reproducibility": reproducibility}
    lab.run(awkward, 8, 2, resize="2:3,9:4,13:0", **job)
    run = lab.run(awkward, 8, 2, replicas=2, **job)

    reference = plain_loop(awkward, batches_of(45, 8, epochs=4))
    assert_same_experiment(run, reference)
    ema = reference.problem.state["ema"].state_dict()
    torch.testing.assert_close(lab.extra_state()["ema"], ema, rtol=0, atol=1e-9)


def test_a_compiled_model_does_not_compile_again_at_a_resize(lab):
    run = lab.run(script(samples=48, compile=True), 24, duration={"steps": 12}, resize="3:3,6:2,9:4")

    assert {note["step"] for note in lab.notes("compiled")} == {None}, "all of it before a worker's first step"
    assert max(Counter(note["pid"] for note in lab.notes("compiled")).values()) <= 2
    assert_same_experiment(run, plain_loop(script(samples=48), batches_of(48, 24, steps=12)))


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_resizes_and_stops(lab, seed):
    draw = random.Random(seed)
    samples, epochs, drop_last = draw.randint(2, 60), draw.randint(3, 4), draw.random() < 0.25
    batch = draw.randint(1 + samples // 8, samples if drop_last else samples + 2)
    micro, data_seed = draw.randint(1, batch), draw.randrange(2**63)
    batches = batches_of(samples, batch, epochs=epochs, seed=data_seed, drop_last=drop_last)
    epoch_end = len(batches) // epochs * draw.randint(1, epochs - 1)
    points = sorted({epoch_end, *draw.choices(range(1, len(batches)), k=3)})
    stop = epoch_end if seed % 2 else draw.choice(points)
    sizes = {0: draw.randint(1, 3)} | {point: draw.randint(1, 4) for point in points}
    job = {
        "duration": {"epochs": epochs},
        "data": {"seed": data_seed},
        "dropLast": drop_last,
        "learningRate": {"schedule": "Cosine", "peak": 0.02},
        "reproducibility": draw.choice(["Rounding", "Bitwise"]),
    }
    before = [f"{point}:{sizes[point]}" for point in points if point < stop]
    after = [f"{point}:{sizes[point]}" for point in points if point > stop]

    paused = lab.run(
        script(samples=samples), batch, micro, replicas=sizes[0], resize=",".join([*before, f"{stop}:0"]), **job
    )
    assert paused.column("step")[-1] == stop
    run = lab.run(script(samples=samples), batch, micro, replicas=sizes[stop], resize=",".join(after), **job)

    assert_same_experiment(run, plain_loop(script(samples=samples), batches, cosine(0.02, len(batches))))
    assert run.column("worldSize") == [sizes[max(p for p in sizes if p < step)] for step in run.column("step")]
    passes = [note["batch"] for note in lab.notes("passes")]
    assert max(map(len, passes)) <= micro
    seen, per_epoch = [index for ids in passes for index in ids], sum(map(len, batches)) // epochs
    assert len(seen) == per_epoch * epochs
    for epoch in range(epochs):
        assert len(set(seen[epoch * per_epoch : (epoch + 1) * per_epoch])) == per_epoch


def test_joiners_draw_a_large_state_from_several_peers(lab):
    problem = script("WideWithMomentum")
    run = lab.run(problem, 8, replicas=2, duration={"steps": 4}, resize="2:4")

    assert_same_experiment(run, plain_loop(problem, batches_of(50, 8, steps=4)))
    for rank in (2, 3):
        assert {peer for note in lab.notes("received") if note["rank"] == rank for peer in note["senders"]} == {0, 1}
