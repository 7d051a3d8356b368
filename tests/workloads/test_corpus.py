import codecs
import errno
import json
import os
import sys
from pathlib import Path

import pytest

from steadystep.workloads.gpt.corpus.split import MAX_HELD_OUT_SAMPLES
from steadystep.workloads.gpt.options import InputError
from support.corpora import FORMATS, PACKERS, read_corpus, save, split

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
    assert read(tmp_path, "a.json", saved("[\n" + ",\n".join(RECORDS) + "\n]")) == CORPUS
    assert read(tmp_path, "a.csv", saved(f'id,text\n1,"{DOCUMENTS[0]}"\n2,{DOCUMENTS[1]}\n')) == CORPUS


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_corpus(tmp_path, suffix, packing):
    assert read_corpus([save(tmp_path / f"a{suffix}{packing}", DOCUMENTS)], None) == CORPUS


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_spreadsheets_delimiter_and_empty_rows(tmp_path, delimiter):
    assert read(tmp_path, "a.csv", "|\nid| text\n1|a, b\n|\n\n2|c\n".replace("|", delimiter).encode()) == b"a, b\n\nc"


@pytest.mark.parametrize(
    ("name", "kind"), [("a.jsonlines", ".jsonl"), ("a.jl", ".jsonl"), ("a.csv", ".csv"), ("a", ".jsonl"), ("a", ".csv")]
)
def test_the_field_is_read_and_not_the_raw_syntax(tmp_path, name, kind):
    path = save(tmp_path / f"b{kind}", DOCUMENTS, "body").rename(tmp_path / name)
    assert read_corpus([path], "body") == read_corpus([tmp_path], "body") == CORPUS


@pytest.mark.parametrize("names", [["train-0.jsonl.gz", "train-1.jsonl.gz"], ["train.json"], ["data/0.parquet"]])
def test_the_shards_beside_a_readme_are_read_and_what_is_not_is_told(tmp_path, names):
    for name in names:
        save(tmp_path / name, DOCUMENTS)
    (tmp_path / "README.md").write_text("# About this data set")
    (tmp_path / "dataset_info.json").write_text('{"splits": 1}')

    assert read_corpus([tmp_path], None) == b"\n\n".join([CORPUS] * len(names))
    report = split([tmp_path]).report
    assert all(name in report.read for name in names)
    (warning,) = report.warnings
    assert "README.md (it is about the data)" in warning
    assert "dataset_info.json (no field 'text'" in warning


def test_a_readme_is_not_trained_on_for_want_of_readable_data(tmp_path):
    (tmp_path / "README.md").write_text("# About this data set")
    save(tmp_path / "train.json", DOCUMENTS, "body")
    with pytest.raises(InputError, match=r"train\.json, line \d: no field 'text'"):
        split([tmp_path])


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_a_record_without_text_among_thousands_is_counted_in_one_warning(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", [*["a"] * 2000, None, "b"])
    assert read_corpus([path]) == b"a\n\n" * 2000 + b"b"
    assert split([path]).report.warnings == [f"passed over 1 record with no text in 'text': 1 in {path}"]


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ijson", None)
    with pytest.raises(InputError, match=r"a\.json: reading it needs ijson: .*steadystep\[corpora\]"):
        read_corpus([save(tmp_path / "a.json", DOCUMENTS)])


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
        ("a.jsonl.gz", b"\x1f\x8b", r"a.jsonl.gz: damaged or cut short"),
        ("a.txt.zst", PACKERS[".zst"](CORPUS)[:-3], r"a.txt.zst: damaged or cut short"),
        ("a.txt.xz", b"", r"a.txt.xz: .xz is not read"),
        ("a.parquet", b"PAR1", r"a.parquet: not Parquet, or damaged"),
        ("a.parquet", FORMATS[".parquet"]([{"body": "a"}]), r"a.parquet: no field 'text' among \['body'\]"),
        ("a.parquet", FORMATS[".parquet"]([{"text": 1}]), r"a.parquet, row 1: field 'text' is 1, not a string"),
        ("a.csv", b"id,text\n1,one, two", r"a.csv, line 2: the header has 2 cells, and this row 3"),
        ("a.csv", b'text\none\n"two\nthree', r"a.csv, line 3: not CSV"),
        ("a.csv", b"text,text\na,b", r"a.csv, line 1: 2 columns are named 'text'"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', r"a.jsonl, line 3: not JSON .*column 10"),
        ("a.jsonl", b"[" * 100_000, r"a.jsonl, line 1: not JSON"),
        ("a.jsonl", b'{"a":' * 100_000, r"a.jsonl, line 1: not JSON"),
        ("a.json", b'["a"]', r"a.json, line 1: not a JSON object"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', r"a.json, line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}', r"a.jsonl, line 1: no field 'text' among \['body'\].*--text-field"),
        ("a.jsonl", b'{"text": ["a"]}', r"a.jsonl, line 1: field 'text' is \S+, not a string"),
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


def test_the_default_corpus_is_real_text():
    corpus = read_corpus([], "text")
    assert len(corpus) > 300_000
    assert b"statement" in corpus


def split_text(folder, text):
    (folder / "a.txt").write_bytes(text)
    return split([folder / "a.txt"], context=4)


def test_the_end_is_held_out_and_shares_no_target_with_the_rest(tmp_path):
    text = b"".join(b"%03d " % number for number in range(41))
    found, windows = split_text(tmp_path, text), [text[start : start + 5] for start in range(0, 160, 4)]
    assert (list(found.training), found.held_out) == (windows[:38], windows[38:])
    assert len(split_text(tmp_path, b"a" * 100_001).held_out) == MAX_HELD_OUT_SAMPLES


def test_the_least_data_is_one_sample_for_each_side(tmp_path):
    found = split_text(tmp_path, b"123456789")
    assert (list(found.training), found.held_out) == ([b"12345"], [b"56789"])
    with pytest.raises(InputError, match="8 bytes of text, and --context 4 needs at least 9"):
        split_text(tmp_path, b"12345678")
