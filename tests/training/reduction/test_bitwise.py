import hashlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.training.reduction.tree import Subtree, TreeSum, subtrees
from support.training import assert_same_experiment, batches_of, plain_loop, script

BITWISE = {"duration": {"epochs": 3}, "reproducibility": "Bitwise"}


def test_dropout_and_batch_norm_give_the_same_bytes_at_any_size(new_lab):
    noisy = script("Noisy", 100)
    fixed = new_lab().run(noisy, 29, 4, **BITWISE)
    resized = new_lab().run(noisy, 29, 4, resize="2:3,4:2,7:5", **BITWISE)

    assert resized.weight_bytes == fixed.weight_bytes
    assert resized.column("loss") == fixed.column("loss")
    assert "warning" not in resized.text
    completion = json.loads((resized.output / "completed.json").read_text())
    assert completion["weightsSha256"] == hashlib.sha256(fixed.weight_bytes).hexdigest()


def test_running_statistics_are_those_of_a_plain_loop_that_accumulates(lab):
    run = lab.run(script("Normalized", 48), 20, 4, resize="2:3,5:2", **BITWISE)

    assert_same_experiment(run, plain_loop(script("Normalized", 48), batches_of(48, 20, epochs=3), micro=4))


def test_a_model_that_depends_on_the_split_gets_one_warning_under_rounding(lab):
    run = lab.run(script("Noisy", 48), 24, duration={"steps": 6}, replicas=2, resize="3:3")

    assert run.text.count("warning") == 1
    assert "BatchNorm and dropout" in run.text


@pytest.mark.parametrize("workers", [1, 4])
def test_dropout_saved_on_two_workers_loads_at_another_size_and_ranks_draw_apart(lab, workers):
    noisy = script("Noisy", 48, draw=True)
    lab.run(noisy, 24, duration={"steps": 6}, replicas=2, resize="3:0")
    run = lab.run(noisy, 24, duration={"steps": 6}, replicas=workers)

    assert run.column("worldSize") == [2] * 3 + [workers] * 3
    drawn = [note["drawn"] for note in lab.notes("passes")]
    assert len(set(drawn)) == len(drawn) == 3 * (2 + workers)


def test_a_joiner_on_other_hardware_gets_a_warning(lab):
    run = lab.run(script(on_rank={"1": {"other_hardware": True}}), 25, 5, resize="2:2", **BITWISE)

    assert run.text.count("other hardware") == 1
    assert "Abacus" in run.text


def test_the_thread_count_is_pinned(new_lab):
    runs = [
        new_lab().run(script("Wide", threads=threads), 50, 50, duration={"steps": 2}, reproducibility="Bitwise")
        for threads in (1, 3)
    ]

    assert runs[0].weight_bytes == runs[1].weight_bytes


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 70), st.lists(st.integers(0, 70), max_size=6))
def test_the_tree_rounds_alike_however_its_leaves_are_dealt(count, cuts):
    leaves = torch.randn(count, 64, generator=torch.Generator().manual_seed(count))

    def by_definition(part):
        if len(part) == 1:
            return part[0]
        half = 1 << (len(part) - 1).bit_length() - 1
        return by_definition(part[:half]) + by_definition(part[half:])

    ends = [0, *sorted(min(cut, count) for cut in cuts), count]
    whole = TreeSum(leaves, [64])
    for run in map(range, ends, ends[1:]):
        own = TreeSum(leaves, [64])
        for leaf in run:
            own.add(Subtree(leaf, 1), [leaves[leaf].clone()])
        assert [subtree for subtree, _ in own._stack] == subtrees(run)
        for subtree, vector in own._stack:
            whole.add(subtree, vector)

    assert torch.equal(whole.root()[0], by_definition(leaves))


def test_a_gradient_of_many_megabytes_too(new_lab):
    spec = {"duration": {"steps": 2}, "reproducibility": "Bitwise"}
    alone, three = (new_lab().run(script("Wide"), 7, 1, replicas=replicas, **spec) for replicas in (1, 3))
    assert three.weight_bytes == alone.weight_bytes
