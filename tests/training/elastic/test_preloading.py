"""A large state reaches a joiner while the job trains."""

import functools
import itertools
from collections import Counter

import pytest

from steadystep.training.elastic.routes import waves
from support.jobs import Finished, read_log
from support.training import Lab, mishap, script, until

JOB = {"reproducibility": "Bitwise", "duration": {"steps": 10**4}}
STATE_BYTES, MATRIX_BYTES = 3 * 9 * 2**20, 2**20


@pytest.fixture
def grow(lab, capfd):
    """From so many replicas by one more. The run is paused once it has made a few steps at that size."""

    def run(problem, replicas=2, **job):
        async def steer(job):
            await until(lambda: len(read_log(lab.output)) >= 2)
            size = read_log(lab.output)[-1]["worldSize"] // replicas * (replicas + 1)
            job.scale(replicas + 1)
            await until(lambda: [line["worldSize"] for line in read_log(lab.output)[-3:]] == [size] * 3)
            job.scale(0)

        lab.run_and_steer(problem, 4, 1, steer, replicas=replicas, **JOB, **job)
        return Finished(lab.output, 0, "".join(capfd.readouterr()))

    return run


@pytest.fixture
def assert_undisturbed(tmp_path, python):
    def check(run, problem):
        alone = Lab(tmp_path / "alone", python).run(problem, 4, 1, resize=f"{len(run.log)}:0", **JOB)
        assert run.column("loss") == alone.column("loss")
        assert run.column("gradNorm") == alone.column("gradNorm")
        assert "warning" not in run.text

    return check


def received(lab, **which):
    return sum(note["bytes"] for note in lab.notes("received") if which.items() <= note.items())


def test_only_what_the_body_changes_is_sent_in_the_pause(lab, grow, assert_undisturbed):
    run = grow(problem := script("LargeAndDecayed"))

    assert_undisturbed(run, problem)
    assert received(lab, rank=2, preloading=True) > STATE_BYTES
    assert MATRIX_BYTES <= received(lab, rank=2, preloading=False) < 2 * MATRIX_BYTES


def test_on_the_simulated_device_it_travels_between_the_devices(lab, grow, assert_undisturbed):
    run = grow(problem := script("Large", simulated=True))

    assert_undisturbed(run, problem)
    assert {note["device"] for note in lab.notes("steps")} == {"cuda"}
    assert received(lab, rank=2) < MATRIX_BYTES, "of what goes through the host"


def test_a_replica_is_sent_one_copy_and_spreads_it(lab, grow, assert_undisturbed):
    run = grow(problem := script("Large"), replicas=1, gpusPerReplica=2)

    assert_undisturbed(run, problem)
    by_sender = Counter()
    for note in lab.notes("received"):
        if note["rank"] > 1 and note["preloading"]:
            by_sender["member" if max(note["senders"]) < 2 else "neighbour"] += note["bytes"]
    assert by_sender["member"] == by_sender["neighbour"] > STATE_BYTES
    assert received(lab, rank=2, preloading=False) < MATRIX_BYTES


def test_a_preloaded_joiner_that_differs_is_turned_away(lab, capfd):
    heard = []

    async def steer(job):
        await until(lambda: len(read_log(lab.output)) >= 2)
        job.scale(2)
        await until(lambda: heard.extend(capfd.readouterr()) or "the loss differs" in "".join(heard))
        job.scale(0)

    lab.run_and_steer(script("Large", on_rank={"1": {"problem": "LargeWithOtherLoss"}}), 4, 1, steer, **JOB)

    assert received(lab, rank=1, preloading=True) > STATE_BYTES
    assert {line["worldSize"] for line in read_log(lab.output)} == {1}


def test_a_joiner_that_dies_costs_the_members_no_step(lab, grow, assert_undisturbed):
    run = grow(script("Large", mishaps=[mishap("SIGKILL", 3, "preload", 2)]))

    assert list(lab.folder.glob("notes/mishap-*"))
    assert len(lab.notes("passes")) == sum(run.column("samples"))
    assert_undisturbed(run, script("Large"))


def test_after_a_donor_dies_the_joiner_is_preloaded_again(lab, grow, assert_undisturbed):
    run = grow(script("Large", mishaps=[mishap("SIGKILL", 3, "parts left", 0)]))

    assert list(lab.folder.glob("notes/mishap-*"))
    assert len(lab.notes("started")) == 4
    assert received(lab, rank=2, preloading=False) < 2 * MATRIX_BYTES
    assert_undisturbed(run, script("Large"))


@pytest.mark.unit
@pytest.mark.parametrize(("workers", "held", "joining"), list(itertools.product((1, 4), (1, 3), (1, 9))))
def test_each_receiver_is_served_once_by_workers_that_have_the_state(monkeypatch, workers, held, joining):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
    have, receivers = set(range(held * workers)), range(held * workers, (held + joining) * workers)
    from_outside = 0
    for wave in waves(0, sorted(have), receivers):
        assert {*functools.reduce(list.__add__, wave.senders.values()), *wave.copies.values()} <= have
        assert not have & wave.senders.keys()
        have |= wave.senders.keys()
        from_outside += sum(own[0] // workers != rank // workers for rank, own in wave.senders.items())
    assert have == set(range(receivers.stop))
    assert from_outside == joining
