import random
import re
import socket
from pathlib import Path

import pytest

from steadystep.contract.settings import SettingError
from steadystep.contract.uris import beside
from steadystep.store import ObjectPath, create_file, locate
from steadystep.store.client import Conflict
from steadystep.store.streams import PART_BYTES
from support.command_line import steadystep


@pytest.mark.unit
@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("runs/a", Path("runs/a")),
        ("12:30/a", Path("12:30/a")),
        ("s3://runs/a/", ObjectPath("s3://runs", "a")),
        (Path("gs://runs/a/.b"), ObjectPath("gs://runs", "a/.b")),
        ("az://runs", ObjectPath("az://runs", "")),
    ],
)
def test_a_place_is_a_folder_or_a_prefix(text, place):
    assert locate(text) == place


@pytest.mark.unit
@pytest.mark.parametrize("text", ["s3a://runs/a", "S3://r/a", "s3://", "s3://r/../a", "s3://r//a", "s3://k:s@r/a"])
def test_no_other_uri_becomes_a_local_folder(text):
    with pytest.raises(SettingError, match=f"^--output: {re.escape(repr(text))} should be"):
        locate(text, "--output")


@pytest.mark.unit
def test_a_relative_path_stays_in_the_bucket():
    assert beside("s3://runs/team/b/", "a") == "s3://runs/team/a"
    assert beside("s3://runs/b", "../../a") == beside("s3://runs", "./a") == "s3://runs/a"


@pytest.mark.parametrize("size", [0, 5, PART_BYTES, 2 * PART_BYTES + 3])
def test_an_object_appears_whole_and_reads_like_a_file(s3, size):
    path, data = locate(s3.new_uri()) / "a b#?%20ü+*~", random.Random(size).randbytes(size)
    with create_file(path) as file:
        file.write(data[:3])
        file.write(data[3:])
        assert not path.exists()
    assert list(path.parent.iterdir()) == path.parent.objects() == [path]
    with path.open("rb") as file:
        assert file.read() == data
        assert (file.seek(size // 2), file.read(7)) == (size // 2, data[size // 2 :][:7])


def test_a_reader_never_mixes_two_versions(s3):
    (path := locate(s3.new_uri()) / "a").write_bytes(b"old")
    with path.open("rb") as file:
        path.write_bytes(b"new")
        with pytest.raises(Conflict):
            file.read()


def test_failures_are_those_of_a_file_system(s3, monkeypatch):
    with pytest.raises(FileNotFoundError):
        (locate(s3.new_uri()) / "a").read_bytes()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for request in (ObjectPath.read_bytes, ObjectPath.objects, lambda path: path.write_bytes(b"")):
        with pytest.raises(PermissionError):
            request(locate(s3.new_uri()))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ConnectionError):
            locate(s3.new_uri()).read_bytes()


@pytest.mark.parametrize(
    ("name", "spoilt"),
    [
        ("AWS_ENDPOINT_URL", lambda value: value.removeprefix("http://")),
        ("AWS_ENDPOINT_URL", lambda value: f"{value} "),
        ("AWS_ACCESS_KEY_ID", lambda value: f"{value}\n"),
        ("AWS_SECRET_ACCESS_KEY", lambda value: f"{value}\r"),
    ],
)
def test_a_variable_that_cannot_be_sent_is_named_and_not_shown(s3, monkeypatch, tmp_path, name, spoilt):
    monkeypatch.setenv(name, value := spoilt(s3.variables[name]))
    outcome = steadystep("fetch", s3.new_uri(), tmp_path / "copy")
    assert (outcome.code, outcome.err.startswith(f"error: {name}: ")) == (2, True)
    assert value.strip() not in outcome.err
