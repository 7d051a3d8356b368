import contextlib
import hashlib
import json

import pytest
import torch

from steadystep.training.base.errors import Fenced
from steadystep.training.storage.step_log import StepLog
from steadystep.training.storage.writers.folder_writer import FolderWriter
from support.jobs import read_log
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

JOB = {"duration": {"steps": 30}, "checkpoint": {"everySteps": 10, "keep": 2}}


def assert_undisturbed(run):
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=30)))


def test_checkpoints_are_whole_pruned_and_safe_to_load(lab):
    run = lab.run(script(), 8, **JOB)

    assert run.checkpoints == [20, 30]
    for folder in run.output.glob("checkpoints/*"):
        manifest = json.loads((folder / "manifest.json").read_text())
        assert (manifest["version"], manifest["experiment"]["globalBatchSize"]) == (1, 8)
        assert manifest["sha256"] == {"state.pt": hashlib.sha256((folder / "state.pt").read_bytes()).hexdigest()}
        assert torch.load(folder / "state.pt", weights_only=True)["step"] == manifest["step"]


def test_checkpoints_by_minutes(lab):
    run = lab.run(script(), 8, duration={"steps": 4}, checkpoint={"everyMinutes": 1e-9, "keep": 9})

    assert run.checkpoints == [1, 2, 3, 4]


def test_training_goes_on_while_a_checkpoint_is_written_and_the_checkpoint_is_of_its_own_step(lab):
    slow = script(saving={"10": "wait for step 15"})
    run = lab.run(slow, 8, duration={"steps": 30}, checkpoint={"everySteps": 10})

    saved = torch.load(run.output / "checkpoints/step-00000010/state.pt", weights_only=True)["parts"]["model"]
    expected = plain_loop(script(), batches_of(50, 8, steps=10)).problem.model.state_dict()
    torch.testing.assert_close(saved, expected, rtol=0, atol=1e-9)


def test_a_kill_while_saving_resumes_from_the_checkpoint_before(lab):
    run = lab.run(script(saving={"20": "die"}), 8, duration={"steps": 30}, checkpoint={"everySteps": 10, "keep": 1})

    assert "resuming after step 10" in run.text
    assert_undisturbed(run)


def test_a_full_disk_keeps_the_last_checkpoint_and_training_goes_on(lab):
    run = lab.run(script(saving={"20": "disk full"}), 8, **JOB)

    assert "The checkpoint of step 20 failed" in run.text
    assert run.checkpoints == [10, 30]


@pytest.mark.parametrize("damaged", ["state.pt", "manifest.json"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(lab, damaged):
    paused = lab.run(script(), 8, resize="20:0", **JOB)
    path = paused.output / "checkpoints/step-00000020" / damaged
    path.write_bytes(path.read_bytes()[:100])
    with (paused.output / "steps.jsonl").open("a") as log:
        log.write('{"version":1,"step":21,"ep')
    run = lab.run(script(), 8, **JOB)

    assert "Passing over the checkpoint of step 20" in run.text
    assert len(list(run.output.glob("checkpoints/unusable-*"))) == 1
    assert_undisturbed(run)


def test_starting_over_is_said(lab):
    run = lab.run(script(mishaps=[mishap("SIGKILL", 5, "body", 0)]), 8, **JOB)

    assert "starts again from step 1" in run.text
    assert_undisturbed(run)


def test_a_resume_as_another_experiment_is_refused_with_both_values_and_loses_nothing(lab):
    paused = lab.run(script(), 8, resize="12:0", **JOB)
    log = paused.log

    for changed, batch, more, words in [
        (script(samples=51), 8, {}, ["spec.data.samples", "length of 50", "length of 51"]),
        (script(), 8, {"data": {"seed": 7}}, ["spec.data.seed", "seed 0", "seed 7"]),
        (script(), 9, {}, ["spec.batch.globalSize", "size 8", "size 9"]),
        (script("Normalized"), 8, {}, ["model does not fit"]),
    ]:
        refused = lab.run(changed, batch, expect=2, **JOB, **more)
        assert all(word in refused.text for word in words), refused.text
        assert "Traceback" not in refused.text
        assert (refused.log, refused.checkpoints) == (log, [10, 12])

    assert_undisturbed(lab.run(script(), 8, **JOB))


def test_a_checkpoint_from_a_later_release_is_refused_and_left_alone(lab):
    paused = lab.run(script(), 8, resize="5:0", **JOB)
    (paused.output / "checkpoints/step-00000005/manifest.json").write_text('{"version": 99}')

    refused = lab.run(script(), 8, expect=2, **JOB)

    assert "format version 99" in refused.text
    assert refused.checkpoints == [5]


def test_a_writer_that_was_replaced_can_publish_nothing(tmp_path):
    def lines(writer, *steps):
        return [(step, json.dumps({"step": step, "by": writer}) + "\n") for step in steps]

    old = FolderWriter(tmp_path, "job", 1, 0, spare=[])
    old_log = StepLog(old, 0)
    old_log.catch_up(lines("old", 1, 2, 3))

    def publish_across_a_takeover():
        with old.creating("model.pt") as file:
            file.write(b"stale")
            with contextlib.closing(StepLog(FolderWriter(tmp_path, "job", 2, 0, spare=[]), 2)) as new_log:
                new_log.catch_up(lines("new", 2, 3))

    with pytest.raises(Fenced):
        publish_across_a_takeover()
    with contextlib.closing(old_log), pytest.raises(Fenced):
        old_log.catch_up(lines("old", 4))
    for stale_act in (
        lambda: old.remove(tmp_path / "steps.jsonl"),
        lambda: StepLog(old, 4),
        lambda: FolderWriter(tmp_path, "job", 1, 1, spare=[]),
    ):
        with pytest.raises(Fenced):
            stale_act()

    assert [(line["step"], line["by"]) for line in read_log(tmp_path)] == [(1, "old"), (2, "old"), (3, "new")]
    assert not (tmp_path / "model.pt").exists()
