"""A corpus that a release trained on gives the same samples today."""

import hashlib
import json
import random
import sys
from pkgutil import resolve_name

import pytest

from released.releases import TODAY
from support.corpora import save, split
from support.jobs import finish, start

GPT = "steadystep.workloads.gpt"


@pytest.fixture
def folder(tmp_path):
    """With what the release read, and what it left alone."""
    folder, words = tmp_path / "corpus", ["a", "Größe ", "🙂", "\n", "\r\n", "\r", " ", "\ufeff", "\u2028"]
    text = "".join(random.Random(0).choices(words, k=3000))
    save(folder / "a/records.jsonl", [text[:50], "", "\n", text[50:900]])
    save(folder / "a/records.jsonl.gz", ["a copy"])
    save(folder / "labels.csv", ["cat"], "label")
    (folder / "a-b.txt").write_bytes(f"\ufeff\n\n{text}\n\n".encode("utf-16"))
    (folder / "README.md").write_text("# About")
    (folder / "blank.txt").write_text("\n\n")
    (folder / "package.json").write_text(json.dumps({"name": "notes"}, indent=2))
    (folder / "empty.json").write_text("[]")
    return folder


def test_its_run_is_extended_to_the_same_bytes(release, folder, tmp_path):
    def run(tree, output, *flags):
        command = [sys.executable, "-m", GPT, "--data", folder, "--width=16", "--context=8", "--eval-every=1"]
        return start([*command, "--output", tmp_path / output, *flags], env=tree.env)

    whole = finish(run(TODAY, "whole", "--steps=6"), tmp_path / "whole")
    begun = finish(run(release, "old", "--steps=3"), tmp_path / "old")
    extended = finish(run(TODAY, "old", "--steps=6"), tmp_path / "old")

    assert "step 3: held-out" not in extended.text, "it went on from the checkpoint"
    assert "warning" not in extended.text
    assert extended.column("dataDigest") == whole.column("dataDigest")
    assert extended.weight_bytes == whole.weight_bytes
    assert next(line for line in begun.text.splitlines() if "step 3: held-out" in line) in whole.text


class Tokenizer:
    """Its tokens show where a text was cut."""

    eos_token_id = 7

    def encode(self, text, **_):
        return [len(text), *map(ord, text[::997])]


def test_a_tokenizer_gets_the_same_texts(release, folder):
    (folder / "long.txt").write_text("a line of é\r\n" * 200_000 + "x" * 2**21 + "\n" * 200_000 + "end")
    encoding = resolve_name(f"{GPT}.pretrained:_encoding")(Tokenizer())
    today = split([folder], 4, encoding)
    with release.imported():
        documents = resolve_name(f"{GPT}.corpus:read_documents")([folder], "text")
        tokens = resolve_name(f"{GPT}.pretrained:_tokens")(Tokenizer(), documents)
        before = resolve_name(f"{GPT}.corpus:split_corpus")(tokens, 4)

    for now, text in ((today.training, before.training), (today.held_out, before.held_out)):
        assert list(now) == [bytes(text[at : at + 5]) for at in range(0, len(text) - 4, 4)]
    assert today.digest == hashlib.sha256(before.training).hexdigest()
