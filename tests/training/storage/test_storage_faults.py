"""Storage faults lose nothing, and are told."""

import contextlib
import gc
import io
import json
import shutil
import signal
import weakref

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract import env
from steadystep.contract.timeouts import Timeouts
from steadystep.training.state.snapshot import plain
from steadystep.training.storage import step_log
from steadystep.training.storage.writers.folder_writer import FolderWriter
from support.jobs import finish, read_log, start, wait_until
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

JOB = {"duration": {"steps": 30}, "checkpoint": {"everySteps": 10}}


def assert_undisturbed(run):
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=30)))


def line(step):
    return json.dumps({"step": step, "padding": "x" * 150}) + "\n"


@pytest.mark.parametrize(("resize", "step"), [(None, 30), ("25:0", 25)], ids=["at the end", "at a pause"])
def test_on_a_full_disk_the_state_is_held_and_the_write_tried_again(lab, resize, step):
    full = script(no_space={"in": "fsync", "steps": [step + 1, 99]})
    process = lab.start(full, 8, replicas=2, resize=resize, **JOB)
    assert any("No space left on device. The job holds its state" in text for text in process.stdout)
    lab.go_on()
    run = finish(process, lab.output)

    assert run.checkpoints[-1] == len(run.log) == step
    assert len(lab.notes("steps")) == 2 * step


@pytest.mark.unit
def test_taking_a_long_log_over_reads_and_writes_only_its_end(tmp_path):
    (tmp_path / "steps.jsonl").write_text("".join(map(line, range(1, 100_001))))
    before = psutil.Process().io_counters()
    with contextlib.closing(step_log.StepLog(FolderWriter(tmp_path, "job", 1, 0, spare=[]), 99_990)) as log:
        log.catch_up([(99_991, line(99_991))])
    last, after = step_log.last_logged_step(tmp_path), psutil.Process().io_counters()

    assert after.read_chars - before.read_chars + after.write_chars - before.write_chars < 2**20
    assert last == 99_991
    assert (tmp_path / "steps.jsonl").read_text() == "".join(map(line, range(1, 99_992)))


@pytest.mark.unit
@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 12), st.data())
def test_one_damaged_number_costs_no_other_line(count, data):
    through, place = data.draw(st.integers(0, count)), data.draw(st.integers(0, count - 1))
    lines = [line(step) for step in range(1, count + 1)]
    lines[place] = line(data.draw(st.sampled_from([0, 70, 99])))
    torn = data.draw(st.sampled_from(["", '{"step": 1']))

    found = step_log._end_through(io.BytesIO("".join([*lines, torn]).encode()), through)
    assert found == (through, len("".join(lines[:through])))


@pytest.mark.unit
@pytest.mark.parametrize("after", [[21], [21, 22, 23, 24], [25, 26]])
@pytest.mark.parametrize("before", [[], [1, 2, 3]])
def test_lines_beyond_a_gap_are_cut_back_too(before, after):
    log = "".join(map(line, before + after)).encode()
    assert step_log._end_through(io.BytesIO(log), 20) == (len(before), len("".join(map(line, before))))


@pytest.mark.unit
def test_a_line_from_a_writer_that_was_frozen_past_its_fence_is_removed(tmp_path):
    with contextlib.closing(step_log.StepLog(FolderWriter(tmp_path, "job", 2, 0, spare=[]), 0)) as log:
        log.catch_up([(1, line(1))])
        with (tmp_path / "steps.jsonl").open("a") as stale:
            stale.write(line(1))
        log.catch_up([(2, line(2))])
    assert [one["step"] for one in read_log(tmp_path)] == [1, 2]


def test_a_damaged_digit_is_told_and_the_good_lines_stay(lab):
    log = lab.run(script(), 8, resize="20:0", **JOB).output / "steps.jsonl"
    log.write_text(log.read_text().replace('"step":11,', '"step":18,'))
    run = lab.run(script(), 8, **JOB)

    assert "line 11 has step 18, after step 10" in run.text
    assert run.column("step") == [*range(1, 11), 18, *range(12, 31)]


def test_a_log_that_was_deleted_during_a_pause_has_its_gap_named(lab):
    (lab.run(script(), 8, resize="20:0", **JOB).output / "steps.jsonl").unlink()
    run = lab.run(script(), 8, **JOB)

    assert "steps.jsonl lacks steps 1 to 20" in run.text
    assert run.column("step") == list(range(21, 31))


@pytest.mark.parametrize("removed", ["steps.jsonl", ""], ids=["the log", "the folder"])
def test_what_is_removed_in_mid_run_is_told_and_written_again(lab, removed):
    process = lab.start(script(mishaps=[mishap("wait for the test", 15, "body", 0)]), 8, replicas=2, **JOB)
    wait_until(lambda: len(read_log(lab.output)) == 15 and (lab.output / "checkpoints/step-00000010").exists())
    (lab.output / removed).unlink() if removed else shutil.rmtree(lab.output)
    lab.go_on()
    run = finish(process, lab.output)

    assert "steps 1 to 15 are restored" in run.text
    assert ("the one of step 10 too" in run.text) == (not removed)
    assert (run.output / "run.json").exists()
    assert_undisturbed(run)


@pytest.mark.unit
def test_a_snapshot_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        copied = weakref.ref(plain({"weight": torch.ones(3)}, "model", copy_tensors=True)["weight"])
        assert copied() is None
    finally:
        gc.enable()


def test_a_second_trainer_on_one_folder_is_refused_and_the_first_goes_on(tmp_path, python):
    shape = ["--layers=1", "--width=32", "--context=16", "--epochs=999"]
    command = [*python, "-m", "steadystep.workloads.gpt", *shape, "--output", tmp_path]
    first = start(command)
    assert any("parameters" in text for text in first.stdout)
    second = finish(start(command), tmp_path, expect=2)
    first.terminate()
    stopped = finish(first, tmp_path, expect=128 + signal.SIGTERM)

    assert "Another run is writing to" in second.text
    assert stopped.column("step") == list(range(1, stopped.checkpoints[-1] + 1))


def test_a_rescue_that_outlasts_the_wait_of_the_next_worker_lands(lab, monkeypatch):
    """With the coordinator away, each survivor of a loss saves by itself, one after the other."""
    monkeypatch.setenv(env.TIMEOUTS, Timeouts(heartbeat=0.25, rescue=0.3).model_dump_json())
    slow = script(mishaps=[mishap("wait for the test", 5, "forward", 3)], saving={"4": "take 1.5 s"})
    process = lab.start(slow, 8, replicas=4, duration={"steps": 30})
    try:
        wait_until((lab.folder / "notes/mishap-0-3").exists)
        process.send_signal(signal.SIGSTOP)
        psutil.Process(next(note["pid"] for note in lab.notes("started") if note["rank"] == 3)).kill()
        wait_until((lab.output / "checkpoints/step-00000004").exists)
    finally:
        process.kill()
        process.communicate()

    assert [note["rank"] for note in lab.notes("saves")] == [0], "nobody took the folder from it meanwhile"
