"""Folders and patterns give the same files on a disk and in a bucket."""

import pytest

from steadystep.workloads.gpt.options import InputError
from support.corpora import read_corpus, save

FILES = ["a/1.jsonl.gz", "a/2.parquet", "a/deep/3.jsonl.gz", "a-b/4.csv", "a/.hidden/5.txt", "6 ü.txt"]


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    for name in FILES:
        save(tmp_path / name, [name.rpartition("/")[2][0]])
    if request.param == "disk":
        return tmp_path
    s3 = request.getfixturevalue("s3")
    s3.upload(tmp_path, uri := s3.new_uri())
    return uri


def test_names_folders_and_patterns(root):
    wanted = {"": "61234", "a/": "123", "a/2.parquet": "2", "a/*.gz": "1", "**/*.gz": "13", "a*": "1234", "a/**": "123"}
    found = {place: read_corpus([f"{root}/{place}"]).decode().replace("\n", "") for place in wanted}
    assert found == wanted


def test_what_is_not_there_is_refused(root):
    with pytest.raises(InputError, match=r"\*\.zst: nothing matches this pattern"):
        read_corpus([f"{root}/*.zst"])
    with pytest.raises(InputError, match="absent: No such file"):
        read_corpus([f"{root}/absent"])


def test_an_address_of_another_kind_is_refused():
    with pytest.raises(InputError, match=r"--data.*should be a local folder, or s3://"):
        read_corpus(["ftp://corpus.invalid/a.txt"])
