"""Jobs on streams, mixtures and orders. A sample is a number, so that a plain loop can be given the same ones."""

from collections import Counter

import pytest

from support.command_line import steadystep
from support.training import mishap, plain_loop, script
from training.kinds_of_data import shards_of


def trained_on(run, kind, samples):
    """Each step's samples, from what `steadystep samples` says."""
    third = samples // 3
    places = {
        "stream": lambda shard, offset: shards_of(range(samples))[shard][offset],
        "whole": lambda _, offset: offset,
        "mixture": lambda source, *place: (
            shards_of(range(third))[place[0]][place[1]] if source == 0 else source * third + place[-1]
        ),
    }
    said = [steadystep("samples", run.output, "--step", step) for step in run.column("step")]
    assert not any(one.code for one in said), [one.err for one in said]
    return [[places.get(kind, int)(*map(int, line.split())) for line in one.out.splitlines()] for one in said]


def assert_equals_a_plain_loop(run, batches, samples):
    reference = plain_loop(script(samples=samples), batches)
    assert run.column("loss") == pytest.approx(reference.losses, abs=1e-9)
    for name, expected in reference.problem.model.state_dict().items():
        assert run.weights[name].flatten().tolist() == pytest.approx(expected.flatten().tolist(), abs=1e-9)


@pytest.mark.parametrize("kind", ["stream", "whole", "mixture", "sequential", "weighted", "by length"])
def test_resizes_the_main_workers_death_and_a_pause_change_no_sample(lab, kind):
    source = script(samples=60, data=kind, mishaps=[mishap("SIGKILL", 6, "backward", 0)])
    job = {"duration": {"steps": 20}, "backoffLimit": 1}
    first = lab.run(source, 8, 3, resize="3:3,12:2,15:0", **job)
    run = lab.run(source, 8, 3, **job)

    batches = trained_on(run, kind, 60)
    assert_equals_a_plain_loop(run, batches, 60)
    seen = [number for batch in batches for number in batch]
    assert (first.text + run.text).count("cannot be split") == (kind == "whole")
    assert "has changed" not in run.text
    if kind == "mixture":
        assert run.column("sources") == [[sum(n // 20 == one for n in batch) for one in range(3)] for batch in batches]
        assert Counter(number // 20 for number in seen) == {0: 96, 1: 16, 2: 48}
    elif kind == "weighted":
        assert all(number % 3 for number in seen)
    else:
        assert sorted(seen[:60]) == sorted(seen[60:120]) == list(range(60))
        assert run.column("epoch") == [1] * 8 + [2] * 8 + [3] * 4
        assert (seen[:60] == sorted(seen[:60])) == (kind in ("whole", "sequential"))


def test_epochs_of_a_stream_end_by_themselves_and_can_be_extended(lab):
    source = script(data="stream", evaluate_at=[2, 5])
    assert lab.run(source, 8, duration={"epochs": 1}, resize="3:3").column("samples") == [8] * 6 + [2]
    run = lab.run(source, 8, duration={"epochs": 2}, replicas=2)

    assert run.column("samples") == ([8] * 6 + [2]) * 2
    assert_equals_a_plain_loop(run, trained_on(run, "stream", 50), 50)
    assert Counter(number for note in lab.notes("scored") for number in note["batch"]) == dict.fromkeys(range(47), 2)


def test_a_branch_goes_on_at_its_sources_place(new_lab):
    job = {"duration": {"steps": 270}, "reproducibility": "Bitwise", "checkpoint": {"everySteps": 130}}
    source = new_lab().run(script(data="mixture"), 4, 2, **job)
    origin = {"path": str(source.output), "step": 130}
    branch = new_lab().run(script(data="mixture"), 4, 2, startFrom=origin, **job)

    assert branch.column("dataDigest") == source.column("dataDigest")
    assert branch.weight_bytes == source.weight_bytes
    assert [line["step"] for line in branch.log if "position" in line] == [256]
    assert [steadystep("samples", branch.output, "--step", step).code for step in (256, 257, 270)] == [0] * 3


def test_a_joiner_with_other_shards_is_turned_away(lab):
    run = lab.run(script(data="stream", on_rank={"1": {"other_shards": True}}), 8, duration={"steps": 9}, resize="3:2")

    assert "the data differs" in run.text
    assert set(run.column("worldSize")) == {1}


def test_a_resume_says_that_a_shard_has_changed_and_refuses_another_order(lab):
    lab.run(script(data="stream"), 8, duration={"steps": 9}, resize="3:0")

    other = lab.run(script(data="mixture"), 8, duration={"steps": 9}, expect=2)
    assert "the script's data: the output folder holds a run with order" in other.text
    changed = lab.run(script(data="stream", other_shards=True), 8, duration={"steps": 9})
    assert "The stream has changed since step 3: shard" in changed.text
