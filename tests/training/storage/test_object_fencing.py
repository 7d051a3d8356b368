"""Writers of one folder on a real S3 server, with no training around them."""

import contextlib
import itertools
import json
import random
import threading

import pytest
import torch

from steadystep.contract.settings import Experiment
from steadystep.contract.timeouts import Timeouts
from steadystep.store import ObjectPath, list_checkpoints, locate, open_step_log, rename
from steadystep.store.index import BLOCK_BYTES, read_index
from steadystep.training.base.errors import Fenced, Refusal
from steadystep.training.storage.checkpoints import read_checkpoint, write_checkpoint
from steadystep.training.storage.step_log import StepLog
from steadystep.training.storage.writers import lease
from steadystep.training.storage.writers.object_writer import ObjectWriter

EXPERIMENT = Experiment(global_batch_size=1, steps=9)
NEVER_RENEWS = Timeouts(silence=3600)
QUICK = Timeouts(heartbeat=0.1, silence=2)


@pytest.fixture
def folder(s3):
    return locate(s3.new_uri())


@pytest.fixture
def take(folder):
    """As another process would."""

    def writer(generation, job="job", timeouts=NEVER_RENEWS):
        lease._HELD.clear()
        return stack.enter_context(contextlib.closing(ObjectWriter(folder, job, (generation, 0), timeouts, None)))

    with contextlib.ExitStack() as stack:
        yield writer


def lines(by, steps, padding=0):
    return [(step, json.dumps({"step": step, "by": by, "more": "." * padding}) + "\n") for step in steps]


def logged(folder):
    with open_step_log(folder) as log:
        return [(line["step"], line["by"]) for line in map(json.loads, log)]


def save(writer, by, step):
    write_checkpoint(writer, {"step": step, "by": by, "weights": torch.ones(1)}, EXPERIMENT, 1, unfinished=False)


def finish_the_run(writer, by):
    """From the checkpoint of step 1."""
    with contextlib.closing(StepLog(writer, 1)) as log:
        log.catch_up(lines(by, [2], padding=BLOCK_BYTES))
        log.sync()
    save(writer, by, 2)
    writer.publish_log()
    writer.write_text("model.pt", by)
    (writer.staging / "completed.json").write_bytes(by.encode())
    rename(str(writer.staging / "completed.json"), str(writer.folder / "completed.json"))


def test_whichever_request_of_a_replaced_writer_arrives_late_it_changes_nothing(s3, monkeypatch):
    def attempt(late):
        """The successor runs to its end just before that request reaches the server."""
        folder, requests = locate(s3.new_uri()), itertools.count()

        def take(generation):
            lease._HELD.clear()
            return contextlib.closing(ObjectWriter(folder, "job", (generation, 0), NEVER_RENEWS, None))

        def delayed(request):
            def send(*arguments, **options):
                if threading.current_thread() is threading.main_thread() and next(requests) == late:
                    with take(2) as new:
                        finish_the_run(new, "new")
                return request(*arguments, **options)

            return send

        with take(1) as old:
            with contextlib.closing(StepLog(old, 0)) as log:
                log.catch_up(lines("old", [1]))
            save(old, "old", 1)
            with monkeypatch.context() as patch, contextlib.suppress(Fenced, OSError):
                for name in ("write_bytes", "unlink"):
                    patch.setattr(ObjectPath, name, delayed(getattr(ObjectPath, name)))
                finish_the_run(old, "old")
        return folder if next(requests) > late else None

    tried = 0
    for folder in itertools.takewhile(bool, map(attempt, itertools.count())):
        assert {step: read_checkpoint(path)[1]["by"] for step, path in list_checkpoints(folder).items()} == {2: "new"}
        assert logged(folder) == [(1, "old"), (2, "new")]
        assert json.loads((folder / "steps.jsonl").read_bytes().splitlines()[-1])["by"] == "new"
        assert (folder / "model.pt").read_bytes() == (folder / "completed.json").read_bytes() == b"new"
        tried += 1
    assert tried > 12


def test_an_earlier_generation_cannot_take_the_folder_back(take):
    old = take(1)
    take(2)
    with pytest.raises(Fenced):
        take(1)
    with pytest.raises(Fenced):
        save(old, "old", 1)


def test_a_checkpoint_is_listed_only_once_it_is_whole_and_replaces_its_like(folder, take, s3):
    writer = take(1)
    save(writer, "first", 3)
    with contextlib.suppress(OSError), writer.publishing("step-00000004") as draft:
        (draft / "state.pt").write_bytes(b"half")
        raise OSError
    assert list(list_checkpoints(folder)) == [3]

    save(writer, "second", 3)
    assert read_checkpoint(list_checkpoints(folder)[3])[1]["by"] == "second"
    assert sum(name.startswith("checkpoints/") for name in s3.objects(str(folder))) == 2, "the rest is deleted"
    kept = writer.set_aside(list_checkpoints(folder)[3])
    save(writer, "third", 4)
    assert (list(list_checkpoints(folder)), read_checkpoint(kept)[1]["by"]) == ([4], "second")


@pytest.mark.parametrize("seed", range(3))
def test_the_log_is_what_a_file_would_be_after_any_appends_and_takeovers(folder, take, seed):
    draw, expected = random.Random(seed), []
    for generation in range(1, 7):
        del expected[draw.randint(len(expected) // 2, len(expected)) :]
        with contextlib.closing(StepLog(take(generation), len(expected))) as log:
            for _ in range(draw.randrange(4)):
                steps = range(len(expected) + 1, len(expected) + draw.randrange(2, 9))
                expected += (new := lines(generation, steps, draw.choice([0, BLOCK_BYTES // 5])))
                log.catch_up(new)
            log.sync()
        with open_step_log(folder) as stored:
            assert stored.read().decode() == "".join(line for _, line in expected)
    assert len(read_index(folder)[0].log.tail) < BLOCK_BYTES


def test_a_write_whose_answer_was_lost_does_not_fence_its_own_writer(folder, take, monkeypatch):
    def unanswered(*arguments, write=lease.write_index):
        write(*arguments)
        raise ConnectionError("timed out")

    writer = take(1)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "write_index", unanswered)
        with pytest.raises(ConnectionError):
            save(writer, "lost", 1)
    save(writer, "again", 1)
    assert read_checkpoint(list_checkpoints(folder)[1])[1]["by"] == "again"


def test_another_job_is_refused_while_one_writes_and_follows_one_that_is_silent(take):
    first = take(1, "first", QUICK)
    with pytest.raises(Refusal, match="Another run is writing"):
        take(1, "second", QUICK)
    first.close()

    take(1, "frozen", NEVER_RENEWS)
    take(1, "second", QUICK).close()
    with pytest.raises(Refusal, match="while this one was silent"):
        take(2, "frozen")
