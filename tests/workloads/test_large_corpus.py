import json
import os
import re
import subprocess
import sys

import pytest

from steadystep.workloads.gpt.corpus import shards
from steadystep.workloads.gpt.corpus import split as splitting
from steadystep.workloads.gpt.corpus.documents import documents
from steadystep.workloads.gpt.corpus.finding import find_corpus
from steadystep.workloads.gpt.corpus.pieces import cut
from steadystep.workloads.gpt.options import InputError
from support.corpora import FORMATS, save, split
from support.jobs import finish, job_file, run_command, start

TEXTS = [f"document {number} {'é🙂' * (number % 40)}" for number in range(450)]
PEAK_MEMORY = """
import sys
from steadystep.workloads.gpt.corpus import finding, packing, split
if sys.argv[2] == "streamed":
    split.MAX_SPOOLED_BYTES = 0
samples = split.split_corpus(finding.find_corpus(sys.argv[1:2], None), packing.BYTES, 1000).training
count = len(samples) if sys.argv[2] == "spooled" else sum(1 for one in samples.shards for _ in samples.read(one))
print(count, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def texts_in_pieces(path, size):
    (file,) = find_corpus([str(path)], None).files
    return [["".join(parts) for parts in documents([piece], "text", print)] for piece in cut(file, size)]


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_SPOOLED_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 5000)


@pytest.mark.unit
@pytest.mark.parametrize("size", [97, 4096])
@pytest.mark.parametrize("suffix", [*FORMATS, ".jsonl.gz"])
def test_the_pieces_of_a_file_hold_each_text_once(tmp_path, suffix, size):
    pieces = texts_in_pieces(save(tmp_path / f"a{suffix}", TEXTS), size)
    assert [text for piece in pieces for found in piece for text in found.split("\n\n")] == TEXTS
    assert (sum(map(bool, pieces)) > 1) == (suffix in (".txt", ".jsonl", ".parquet"))


@pytest.mark.unit
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n")])
def test_a_cut_never_falls_within_a_character_or_a_line_end(tmp_path, encoding, newline):
    path = save(tmp_path / "a.jsonl", TEXTS[:5])
    path.write_text(path.read_text(), encoding, newline=newline)
    for size in range(1, 60):
        assert [text for piece in texts_in_pieces(path, size) for text in piece] == TEXTS[:5]


@pytest.mark.unit
@pytest.mark.parametrize("size", [13, 14, 15, 100])
def test_an_error_in_a_later_piece_has_the_files_own_line(tmp_path, size):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 30 + "{\n")
    with pytest.raises(InputError, match=r"a\.jsonl, line 31: not JSON"):
        texts_in_pieces(tmp_path / "a.jsonl", size)


@pytest.mark.unit
@pytest.mark.usefixtures("streamed")
def test_files_shorter_than_a_sample_are_packed_and_what_is_held_out_is_not_trained_on(tmp_path):
    for number in range(2000):
        (tmp_path / f"{number:04}.txt").write_text(f"{number:06}")
    found = split([tmp_path], context=16)
    trained = [window for shard in found.training.shards for window in found.training.read(shard)]
    assert len(found.held_out) == splitting.MAX_HELD_OUT_SAMPLES
    assert len({*trained, *found.held_out}) == len(trained) + len(found.held_out)
    assert 1000 - len(found.training.shards) <= len(trained) + len(found.held_out) < 1000


@pytest.mark.unit
@pytest.mark.usefixtures("streamed")
def test_a_stream_with_a_wrong_field_is_refused_at_once_and_another_file_is_another_text(tmp_path):
    first, second = (save(tmp_path / name, TEXTS) for name in ("a.jsonl", "b.jsonl"))
    digest = split([first, second]).digest
    assert split([tmp_path]).digest == digest
    assert split([first, save(second, TEXTS[1:])]).digest != digest
    with pytest.raises(InputError, match=r"b\.jsonl, line 1: no field 'text'"):
        split([first, save(second, TEXTS, "body")])


@pytest.mark.parametrize(
    ("name", "way"), [("a.jsonl", "spooled"), ("a.jsonl", "streamed"), ("a.json", "spooled"), ("a.txt", "spooled")]
)
def test_memory_does_not_follow_200_mb_with_crlf_and_one_emoji(tmp_path, name, way):
    record = json.dumps({"text": "words " * 665})
    first, each, last = {
        "a.jsonl": ('{"text": "🙂"}', f"\r\n{record}", "\r\n"),
        "a.json": ('[{"text": "🙂"}', f",{record}", "]"),
        "a.txt": ("🙂", record, "\r\n"),  # all one line
    }[name]
    with (path := tmp_path / name).open("w", encoding="utf-8") as file:
        file.writelines([first, *[each] * 50_000, last])
    samples, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path, way]).split())
    path.unlink()
    assert samples > 199_000
    assert kilobytes < 80_000


def over_a_gibibyte(file):
    """Its names, in a folder of their own."""
    (folder := file.with_name("corpus")).mkdir()
    for number in range(2**30 // file.stat().st_size + 1):
        os.link(file, folder / f"{number}{file.suffix}")
    return folder


def gpt(python, *data):
    return [*python, "-m", "steadystep.workloads.gpt", "--layers=1", "--width=16", "--data", *map(str, data)]


def test_a_stream_from_a_bucket_gives_the_same_bytes_through_a_resize_and_a_stop(tmp_path, python, s3):
    file = save(tmp_path / "files/a.jsonl", [None, *TEXTS] * 90)
    s3.upload(file.parent, uri := s3.new_uri())
    times = 2**30 // file.stat().st_size + 1

    def run(output, folder, resize=None):
        spec = {"batch": {"globalSize": 8, "maxMicroSize": 4}, "duration": {"steps": 9}, "reproducibility": "Bitwise"}
        job = job_file(tmp_path, gpt(python, *[f"{folder}/a.jsonl"] * times), **spec)
        return finish(start([*python, *run_command(job, tmp_path / output, resize)]), tmp_path / output)

    fixed = run("fixed", file.parent)
    run("stopped", uri, "3:2,6:0")
    resumed = run("stopped", uri)

    assert resumed.column("worldSize") == [1, 1, 1, 2, 2, 2, 1, 1, 1]
    assert resumed.column("dataDigest") == fixed.column("dataDigest")
    assert resumed.weight_bytes == fixed.weight_bytes
    for words in (f"Data: {times} JSON files", "samples streamed from", "passing over the records", "final: held-out"):
        assert fixed.text.count(words) == 1


def test_bad_data_that_a_stream_meets_late_is_told_in_one_line(tmp_path, python):
    file = save(tmp_path / "a.jsonl", [*TEXTS, 7, *TEXTS * 90])
    result = subprocess.run([*gpt(python, over_a_gibibyte(file)), "--steps=9999"], capture_output=True, text=True)
    assert result.returncode == 2
    assert re.fullmatch(r"error: \S+jsonl, line 451: field 'text' is 7, not a string", result.stderr.splitlines()[-1])
    assert "Traceback" not in result.stderr
