import codecs
import errno
import json
import os
from pathlib import Path

import pytest

from steadystep.workloads.gpt.corpus import MAX_BYTES, MAX_HELD_OUT_SAMPLES, read_corpus, split_corpus
from steadystep.workloads.gpt.options import InputError

pytestmark = pytest.mark.unit

DOCUMENTS = ["Größe zählt\nnicht", "second\u2028document 🙂"]
CORPUS = "\n\n".join(DOCUMENTS).encode()
RECORDS = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in DOCUMENTS]


def read(folder, name, content, field="text"):
    (folder / name).write_bytes(content)
    return read_corpus([folder / name], field)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_encoding_and_line_ends_do_not_change_the_corpus(tmp_path, mark, encoding, newline):
    def saved(text):
        return mark + text.replace("\n", newline).encode(encoding)

    assert read(tmp_path, "a.txt", saved(CORPUS.decode() + "\n")) == CORPUS
    assert read(tmp_path, "a.jsonl", saved("\n".join(RECORDS))) == CORPUS


def test_blank_lines_empty_texts_and_the_marks_of_joined_files_are_skipped(tmp_path):
    content = f'\n{RECORDS[0]}\n \t\n{{"text": ""}}\n\ufeff{RECORDS[1]}\n\n'
    assert read(tmp_path, "a.JSONL", content.encode()) == CORPUS


def test_the_text_field_can_be_chosen(tmp_path):
    assert read(tmp_path, "a.ndjson", b'{"text": "no", "body": "yes"}', field="body") == b"yes"


def test_a_folder_gives_its_visible_text_files_in_order_of_name(tmp_path):
    files = {"b/c.jsonl": '{"text": "two"}', "a.md": "one", "z.txt": "three", "..data/a.md": "copy", "x.png": "image"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_corpus([tmp_path], "text") == b"one\n\ntwo\n\nthree"


def test_a_linked_folder_is_read_and_none_twice(tmp_path):
    for name, text in {"..data/a/x.txt": "one", "m.txt": "two", "z/x.txt": "three"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for link, target in {"a": "..data/a", "latest": "z", "z/up": ".."}.items():
        (tmp_path / link).symlink_to(target)
    assert read_corpus([tmp_path], "text") == b"one\n\ntwo\n\nthree"


def test_a_folder_that_cannot_be_listed_is_not_left_out_in_silence(tmp_path, monkeypatch):
    def list_unless_locked(folder, iterdir=Path.iterdir):  # modes would not stop root
        if folder.name in ("lost+found", "private"):
            raise PermissionError(errno.EACCES, "Permission denied", str(folder))
        return iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", list_unless_locked)
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "lost+found").mkdir()
    assert read_corpus([tmp_path], "text") == b"one"
    (tmp_path / "private").mkdir()
    with pytest.raises(InputError, match="private: Permission denied"):
        read_corpus([tmp_path], "text")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\r\ncaf\xe9", r"a.txt, line 2: byte 0xe9 is not valid UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], r"a.txt, line 2: .* not valid UTF-16"),
        ("a.txt", "no mark".encode("utf-16-le"), r"a.txt, line 1: a NUL byte"),
        ("a.jsonl.gz", b"\x1f\x8b", r"a.jsonl.gz: compressed"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', r"a.jsonl, line 3: not JSON .*column 10"),
        ("a.jsonl", b"[" * 100_000, r"a.jsonl, line 1: not JSON"),
        ("a.json", b'[{"text": "a"}]', r"a.json, line 1: not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"a.jsonl, line 1: no field 'text' among \['body'\].*--text-field"),
        ("a.jsonl", b'{"text": null}', r"a.jsonl, line 1: field 'text' is null, not a string"),
        ("a.jsonl", rb'{"text": "\ud83d"}', r"a.jsonl, line 1: .*half of a surrogate pair"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_paths_that_hold_no_data_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt: No such file"):
        read_corpus([tmp_path / "absent.txt"], "text")
    with pytest.raises(InputError, match="no file in this folder"):
        read_corpus([tmp_path], "text")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe: not a regular file"):
        read_corpus([tmp_path / "pipe"], "text")


def test_too_much_data_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match=f"at most {MAX_BYTES:,}"):
        read_corpus([tmp_path / "a.txt"], "text")


def test_the_default_corpus_is_real_text():
    corpus = read_corpus([], "text")
    assert len(corpus) > 300_000
    assert b"statement" in corpus


def test_the_end_is_held_out_and_shares_no_target_with_the_rest():
    corpus = bytes(range(161))
    split = split_corpus(corpus, context=4)
    assert bytes(split.training) == corpus[:153]
    assert bytes(split.held_out) == corpus[152:]
    assert len(split_corpus(bytes(100_001), context=4).held_out) == 4 * MAX_HELD_OUT_SAMPLES + 1


def test_the_least_data_is_one_sample_for_each_side():
    split = split_corpus(bytes(9), context=4)
    assert (len(split.training), len(split.held_out)) == (5, 5)
    with pytest.raises(InputError, match="8 bytes of text, and --context 4 needs at least 9"):
        split_corpus(bytes(8), context=4)
