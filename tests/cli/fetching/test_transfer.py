"""Fetches from the program that a pod would run, as a process of this machine. e2e/ has the way to that pod."""

import contextlib
import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from steadystep.contract.output import Completion, Manifest, RunInfo
from steadystep.contract.settings import Experiment
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.cluster import in_pod
from steadystep_operator.cli.cluster.reader_manifests import PYTHON
from steadystep_operator.cli.cluster.served_folder import Connection, ServedFolder
from steadystep_operator.cli.fetching.target import is_plain_name, open_target
from steadystep_operator.cli.fetching.transfer import Extent, Transfer
from steadystep_operator.cli.runs.source import explained

EXPERIMENT = Experiment(global_batch_size=8, steps=9)
MIB = 2**20


class Remote:
    """A run's folder. `meanwhile` is called with each file's name, once its first piece has arrived."""

    def __init__(self, folder):
        self.folder, self.copy = folder / "remote", folder / "copy"
        self.warnings, self.taken, self.servers = [], [], []
        self.meanwhile = lambda name: None
        self.write("run.json", RunInfo(experiment=EXPERIMENT).model_dump_json().encode())
        self.write("steps.jsonl", b"one\ntwo\n")

    def write(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def checkpoint(self, step, data=b"state", name="state.pt"):
        manifest = Manifest(step=step, experiment=EXPERIMENT, sha256={name: hashlib.sha256(data).hexdigest()})
        self.write(f"checkpoints/step-{step:08d}/state.pt", data)
        self.write(f"checkpoints/step-{step:08d}/manifest.json", manifest.model_dump_json().encode())

    def complete(self, step=9, weights=b"weights"):
        with zipfile.ZipFile(self.folder / "model.pt", "w") as archive:
            archive.writestr("data/0", weights)
        self.write("completed.json", Completion(step=step, weights_sha256="0").model_dump_json().encode())

    def fetch(self, extent=Extent.RESULT, place="lm on a claim"):
        self.taken.clear()
        source = ServedFolder(place, self._connect)
        with contextlib.closing(source), open_target(self.copy, place) as target, explained(source):
            return Transfer(source, target, self._track, self.warnings.append).run(extent)

    def refused(self, words, *arguments, **options):
        before = contents(self.copy)
        with pytest.raises(UsageError, match=words):
            self.fetch(*arguments, **options)
        assert contents(self.copy) == before

    def _track(self, name, size, pieces):
        self.taken.append(name)
        for number, piece in enumerate(pieces):
            yield piece
            if not number:
                self.meanwhile(name)

    @contextlib.contextmanager
    def _connect(self):
        command = [sys.executable, *PYTHON[1:], Path(in_pod.__file__).read_text(), self.folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            self.servers.append(server)
            try:
                yield Connection(server.stdin.raw.write, server.stdout)
            finally:
                server.kill()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


@pytest.fixture
def remote(tmp_path):
    return Remote(tmp_path)


def test_a_finished_run_brings_its_model_and_more_on_request(remote):
    remote.checkpoint(5)
    remote.checkpoint(9)
    remote.complete()
    remote.write("samples/a b é.png", b"picture")
    remote.write(".writers/job.1.0/draft", b"hidden")

    assert remote.fetch().is_complete
    assert set(contents(remote.copy)) == {"run.json", "steps.jsonl", "model.pt", "completed.json", ".fetched.json"}
    assert set(remote.fetch(Extent.CHECKPOINTS).checkpoints) == {5, 9}
    remote.fetch(Extent.EVERYTHING)
    assert remote.taken == ["steps.jsonl", "samples/a b é.png"], "nothing large comes twice"
    assert visible(remote.copy) == visible(remote.folder)
    record = json.loads((remote.copy / ".fetched.json").read_text())
    assert record["sha256"] == {name: hashlib.sha256(data).hexdigest() for name, data in visible(remote.copy).items()}


def test_a_running_job_brings_its_newest_whole_checkpoint_and_whole_lines(remote):
    assert remote.fetch().checkpoints == {}
    for step in (1, 2, 3):
        remote.checkpoint(step)
    remote.write("checkpoints/step-00000003/unfinished", b"")
    remote.write("model.pt", b"of a script that may yet fail")
    remote.write("steps.jsonl", b"one\ntwo\nthr")

    assert remote.fetch().checkpoints == {2: "checkpoints/step-00000002"}
    assert (remote.copy / "steps.jsonl").read_bytes() == b"one\ntwo\n"
    assert not (remote.copy / "model.pt").exists()


def test_a_checkpoint_that_is_pruned_and_a_log_that_grows_do_no_harm(remote):
    def train_on(name):
        if name == "checkpoints/step-00000002/state.pt":
            remote.checkpoint(3)
            shutil.rmtree(remote.folder / "checkpoints/step-00000001")
        with (remote.folder / "steps.jsonl").open("ab") as log:
            log.write(b"more\n" * MIB)

    remote.checkpoint(1)
    remote.checkpoint(2)
    remote.meanwhile = train_on
    outcome = remote.fetch(Extent.CHECKPOINTS)

    assert (list(outcome.checkpoints), outcome.left_out, remote.warnings) == ([2], 0, [])
    assert [path.name for path in (remote.copy / "checkpoints").iterdir()] == ["step-00000002"]
    assert (remote.copy / "steps.jsonl").read_bytes() == b"one\ntwo\n" + b"more\n" * MIB


def test_a_checkpoint_that_goes_during_a_break_gives_way_to_the_next(remote):
    def prune(name):
        if name == "checkpoints/step-00000001/state.pt":
            remote.checkpoint(2)
            shutil.rmtree(remote.folder / "checkpoints/step-00000001")
            remote.servers[-1].kill()

    remote.checkpoint(1, bytes(3 * MIB))
    remote.meanwhile = prune

    assert list(remote.fetch().checkpoints) == [2]
    assert visible(remote.copy) == visible(remote.folder)


def test_a_large_model_takes_little_memory_and_goes_on_after_a_break(remote):
    remote.complete(weights=bytes(range(251)) * (64 * MIB // 251))
    remote.meanwhile = lambda name: name == "model.pt" and remote.servers[-1].kill()
    tracemalloc.start()
    try:
        remote.fetch()
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()

    assert (len(remote.servers), remote.taken.count("model.pt")) == (2, 1)
    assert visible(remote.copy) == visible(remote.folder)


def test_a_file_that_changes_during_a_break_fails_its_checksum(remote):
    def replace(_):
        remote.servers[-1].kill()
        remote.complete(weights=b"b" * 3 * MIB)

    remote.complete(weights=b"a" * 3 * MIB)
    remote.meanwhile = replace

    remote.refused("model.pt: what has arrived does not match its checksum")
    assert not remote.copy.exists()


def test_damage_at_the_source_is_not_passed_on(remote):
    for step in (1, 2, 3):
        remote.checkpoint(step)
    remote.write("checkpoints/step-00000003/state.pt", b"other")
    (remote.folder / "checkpoints/step-00000002/state.pt").unlink()
    outcome = remote.fetch()
    assert (list(outcome.checkpoints), outcome.left_out) == ([1], 2)
    assert "step 3: state.pt does not match its checksum" in remote.warnings[0]
    assert "state.pt is missing" in remote.warnings[1]

    remote.complete()
    remote.write("model.pt", (remote.folder / "model.pt").read_bytes().replace(b"weights", b"wrights"))
    remote.refused("model.pt .* is damaged")


def test_an_interruption_leaves_the_earlier_copy_as_it_was(remote):
    def interrupt(name):
        if name == "steps.jsonl":
            raise KeyboardInterrupt

    remote.fetch()
    before = contents(remote.copy)
    remote.complete()
    remote.meanwhile = interrupt
    with pytest.raises(KeyboardInterrupt):
        remote.fetch()
    assert contents(remote.copy) == before


def test_names_from_the_source_stay_within_the_folder(remote, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "mine").write_text("mine")
    remote.checkpoint(1, name="../../../escaped")
    remote.write("a\\b", b"")
    remote.write("\x1b[2J", b"")
    (remote.folder / "link").symlink_to(outside)
    (remote.folder / "file link").symlink_to(outside / "mine")
    assert remote.fetch(Extent.EVERYTHING).left_out == 3
    assert set(visible(remote.copy)) == {"run.json", "steps.jsonl"}
    assert not any(map(is_plain_name, ["", "/etc/passwd", "a/../../b", "..", "a//b", ".git/config", "a\0", "\udc80"]))

    remote.write("data/new", b"")
    (remote.copy / "data").symlink_to(outside)
    remote.refused("a link that would lead data/new out", Extent.EVERYTHING)
    assert contents(outside) == {"mine": b"mine"}


def test_the_users_own_files_are_never_replaced(remote):
    remote.write("notes.txt", b"theirs")
    remote.copy.mkdir()
    (remote.copy / "notes.txt").write_text("mine")
    (remote.copy / "model.pt").write_text("mine")
    remote.refused("holds model.pt, which is not from this run")
    (remote.copy / "model.pt").unlink()
    remote.refused("holds notes.txt, which was made here", Extent.EVERYTHING)
    remote.fetch()
    with (remote.copy / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        remote.refused("a run or another fetch is using")
    (remote.copy / "steps.jsonl").write_text("one\ntwo\ntrained on here\n")
    remote.refused("holds steps.jsonl, which was changed here")


def test_another_run_is_never_replaced(remote):
    remote.checkpoint(2)
    remote.fetch()
    remote.refused(
        "another run, lm on a claim. Fetch into another folder, or move the whole folder away", place="other on a claim"
    )
    remote.write("steps.jsonl", b"anew\n")
    remote.refused("has since started over")
    remote.write("steps.jsonl", b"one\n")
    shutil.rmtree(remote.folder / "checkpoints")
    remote.refused("has gone back to before it")
    remote.complete()
    remote.fetch()
    remote.complete(step=20)
    remote.refused("the model.pt of an earlier end")


def test_a_folder_with_no_run_is_refused_with_what_it_has(remote):
    shutil.rmtree(remote.folder)
    remote.refused("holds no run yet, as it has no run.json$")
    remote.write("model.pt", b"a stock script's")
    remote.refused("--all brings the files that are there, such as model.pt")
    remote.fetch(Extent.EVERYTHING)
    assert visible(remote.copy) == {"model.pt": b"a stock script's"}
