"""Which files are shipped."""

import os
import random
import subprocess

import pytest

from cli.submission.folders import shipped, submit, write
from support.jobs import STEADYSTEP

# In pieces, so that no scanner takes this file for a key.
HEADER = "-----BEGIN {}" + "PRIVATE KEY-----"
BODY = "QUJD" * 16


@pytest.mark.unit
def test_credentials_and_what_tools_keep_are_left_out_by_name_whatever_gitignore_says(folder):
    secret = [".env", "conf/.env.local", "prod.ENV", "id_ed25519", "tls.key", ".aws/credentials", ".netrc"]
    kept = [".git/HEAD", "any/pyvenv.cfg", "conda/conda-meta/history", "__pycache__/a.pyc", "lm/steps.jsonl"]
    wanted = ["environment.py", "keys.py", "id_ed25519.pub", "env/grid.py", "data/steps.jsonl", ".gitignore"]
    write(folder, dict.fromkeys([*secret, *kept, "lm/model.pt", *wanted], "!.env\n"))
    os.mkfifo(folder / "pipe")
    outcome = submit(folder, "--dry-run")
    assert set(shipped(outcome)) == {"train.py", *wanted}
    for line in (
        "Packed 7 files as the code ",
        "of at most 4.0 MiB.\n",
        "Left out (may hold credentials): .aws/, .env, .netrc, conf/.env.local, id_ed25519, prod.ENV, tls.key\n",
        "Left out (a virtual environment): any/, conda/\n",
        "Left out (a run's output): lm/\n",
        "Left out (not a regular file): pipe\n",
        "Left out (the job file): job.yaml\n",
    ):
        assert line in outcome.err


@pytest.mark.unit
@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER.format('OPENSSH ')}\n{BODY}\n",
        f"{HEADER.format('RSA ')}\r\nProc-Type: 4,ENCRYPTED\r\nDEK-Info: AES-128-CBC,00\r\n\r\n{BODY}\r\n",
        f'{{"private_key": "{HEADER.format("")}\\n{BODY}"}}',
        f"{HEADER.format('EC ')}\n{BODY}".encode("utf-16"),
        f"users:\n- user:\n    client-key-data: {BODY}\n",
    ],
    ids=["openssh", "encrypted", "json", "utf-16", "kubeconfig"],
)
def test_a_private_key_is_left_out_under_any_name(folder, content):
    write(folder, {"notes.txt": content, "parser.py": f"HEADER = {HEADER.format('')!r}\n"})
    outcome = submit(folder, "--dry-run")
    assert set(shipped(outcome)) == {"train.py", "parser.py"}
    assert "Left out (holds a private key): notes.txt\n" in outcome.err


@pytest.mark.unit
def test_no_link_leads_out_of_what_is_shipped(folder):
    write(folder.parent, {"outside/secret": "", "project/.env": "", "project/lib/a.py": ""})
    links = {"lib/near": folder / "train.py", "alias": "lib", "out": "../outside", "far": "out/secret"}
    for name, target in {**links, "settings": ".env", "loop": "loop", "dangling": "none"}.items():
        (folder / name).symlink_to(target)
    outcome = submit(folder, "--dry-run")
    targets = {name: entry.linkname for name, entry in shipped(outcome).items()}
    assert targets == {"train.py": "", "lib/a.py": "", "lib/near": "../train.py", "alias": "lib"}
    assert "Left out (a link that leads out of the folder): far, out\n" in outcome.err
    assert "Left out (a link to nothing that is shipped): dangling, loop, settings\n" in outcome.err


@pytest.mark.unit
def test_gitignore_is_honoured_with_no_repository(folder):
    rules = {".gitignore": "\ufeff*.log\r\n/data/\r\n[\r\n", "src/.gitignore": "!keep.log\n/local.py\n"}
    ignored = ["a.log", "data/a", "src/b.log", "src/local.py"]
    wanted = ["local.py", "src/keep.log", "src/data/a", "src/deep/local.py"]
    outcome = submit(write(folder, rules | dict.fromkeys(ignored + wanted, "")), "--dry-run")
    assert set(shipped(outcome)) == {"train.py", *rules, *wanted}
    assert "Left out (in .gitignore): a.log, data/, src/b.log, src/local.py\n" in outcome.err


@pytest.mark.unit
def test_the_enclosing_repositorys_rules_count_even_in_a_folder_that_it_ignores(folder):
    write(folder.parent, {".git/info/exclude": "mine\n", ".gitignore": "project/\ntoken\n/project/big\n"})
    write(folder, dict.fromkeys(["mine", "token", "big", "other"], ""))
    assert set(shipped(submit(folder, "--dry-run"))) == {"train.py", "other"}


def test_the_same_files_are_ignored_as_by_git(folder):
    files = [f"{place}{name}" for place in ("", "a/", "a/b/", "a/b/a/", "[c]/", "b/") for name in ("x.log", "y", "z z")]
    patterns = ["*.log", "/y", "y", "a", "b/", "/b", "a/b", "a/*", "**/b/y", "b/**", "z z ", "*", "*/", "?", "#y", "a/"]
    write(folder, dict.fromkeys(files, ""))
    git = ["git", "-C", folder, "-c", f"core.excludesFile={os.devnull}"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    for draw in map(random.Random, range(150)):
        rules = {
            f"{place}.gitignore": "\n".join(draw.choice(["", "", "!"]) + one for one in draw.sample(patterns, 3))
            + "\n!/train.py"
            for place in ("", "a/", "a/b/", "[c]/")
        }
        outcome = submit(write(folder, rules), "--dry-run")
        listed = subprocess.check_output([*git, "ls-files", "-z", "--others", "--exclude-standard"], text=True)
        assert set(shipped(outcome)) == set(listed.split("\0")) - {"", "job.yaml"}, rules


@pytest.mark.unit
def test_the_same_files_give_the_same_manifests_and_any_change_gives_others(folder, tmp_path):
    files = {"train.py": "print('one')\n", "b/é.py": "b", "a.sh": "a"}
    first = submit(write(folder, files), "--dry-run")
    other = write(tmp_path / "other", dict(reversed(files.items())))
    os.utime(other / "a.sh", (1, 1))
    (other / "a.sh").chmod(0o600)
    (other / "empty").mkdir()
    assert submit(other, "--dry-run").out == first.out
    (other / "a.sh").chmod(0o700)
    changed = submit(other, "--dry-run")
    assert shipped(changed)["a.sh"].mode == 0o755
    assert changed.err.split()[6] != first.err.split()[6]


@pytest.mark.unit
def test_a_folder_over_a_limit_is_refused_with_its_largest_files(folder, monkeypatch):
    write(folder, {"data/a.bin": random.Random(0).randbytes(3 * 2**20), "b.bin": random.Random(1).randbytes(2**21)})
    outcome = submit(folder, "--dry-run")
    assert (outcome.code, outcome.out) == (2, "")
    assert "is 5.0 MiB compressed, and the limit is 4.0 MiB" in outcome.err
    assert "  3.0 MiB   data/a.bin\n  2.0 MiB   b.bin\n" in outcome.err

    os.truncate(folder / "b.bin", 2**36)  # it must not be read
    assert "the limit before compression is 64.0 MiB. The largest files:\n  65536.0 MiB" in submit(folder).err
    monkeypatch.setattr("steadystep_operator.cli.submission.folder.MAX_FILES", 3)
    assert "over 3 files, the limit; many are in data." in submit(write(folder, {"data/b": "", "data/c": ""})).err


def test_the_same_is_shipped_in_any_locale(folder):
    write(folder, {".gitignore": "privé.txt\r\n", "privé.txt": "", "donné.txt": ""})
    expected = submit(folder, "--dry-run")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [STEADYSTEP, "submit", "job.yaml", "--workdir=.", "--dry-run"]
    assert subprocess.run(command, cwd=folder, env=ascii_only, capture_output=True, text=True).stdout == expected.out
    assert set(shipped(expected)) == {".gitignore", "donné.txt", "train.py"}
