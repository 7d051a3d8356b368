"""The init container's command, as the manifests have it, with folders here in place of its volumes."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from cli.submission.folders import manifests, submit, volume_of, wheel, write

OFFLINE = "--no-index\n--find-links wheels\n"


@dataclass
class Pod:
    root: Path
    spec: dict

    def run(self, container, **variables):
        variables |= {one["name"]: self.here(one["value"]) for one in container.get("env", ())}
        return subprocess.run(
            [sys.executable, *map(self.here, container["command"][1:])],
            cwd=self.here(container.get("workingDir", "/")),
            env={**os.environ, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", **variables},
            capture_output=True,
            text=True,
        )

    def here(self, word):
        return f"{self.root}{word}" if word.startswith("/") else word

    def failure(self):
        assert self.run(*self.spec["initContainers"]).returncode == 1
        return (self.root / "dev/termination-log").read_text()


@pytest.fixture
def pod_with(folder, tmp_path):
    def make(files):
        objects = manifests(submit(write(folder, files), "--dry-run"))
        write(tmp_path / "pod/steadystep/archive", volume_of(objects))
        return Pod(write(tmp_path / "pod", {"dev/termination-log": ""}), objects[-1]["spec"]["template"]["spec"])

    return make


def test_the_script_finds_its_files_its_requirements_and_the_images_packages(pod_with, tmp_path):
    script = "import builtins, greeting, hooked, of_image, steadystep\n"
    script += "print(open('conf/a').read(), greeting.WORD, builtins.SITE)"
    files = {"greeting.py": "WORD = 'hello'", "greeting.pth": "more", "more/hooked.py": ""}
    requirements = {"requirements.txt": f"{OFFLINE}greeting==1.0\ntorch\nsteadystep\n"}
    pod = pod_with({"train.py": script, "conf/a": "A", **requirements, **wheel("greeting", files, "torch")})
    image = write(tmp_path / "image", {"of_image.py": "", "sitecustomize.py": "import builtins; builtins.SITE = 7"})
    unpacked = pod.run(*pod.spec["initContainers"], PYTHONPATH=str(image))
    assert unpacked.returncode == 0, unpacked.stderr
    assert "Successfully installed greeting-1.0\n" in unpacked.stdout
    trained = pod.run(*pod.spec["containers"], PYTHONPATH=str(image))
    assert (trained.stdout, trained.stderr) == ("A hello 7\n", "")


def test_without_requirements_the_images_python_is_left_as_it_is(pod_with):
    pod = pod_with({})
    assert pod.run(*pod.spec["initContainers"]).returncode == 0
    assert pod.run(*pod.spec["containers"]).stdout == "one\n"
    assert "env" not in pod.spec["containers"][0]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [("absent==1.0", "No matching distribution found for absent==1.0"), ("pydantic==1.0", "conflict")],
)
def test_requirements_that_are_missing_or_would_break_the_agent_fail_in_pips_words(pod_with, wanted, words):
    failure = pod_with({"requirements.txt": OFFLINE + wanted, **wheel("pydantic", {})}).failure()
    assert failure.startswith("requirements.txt could not be installed. pip said:\n")
    assert words in failure


@pytest.mark.parametrize("damage", ["cut short", "other code"])
def test_other_bytes_than_were_submitted_are_not_run(pod_with, folder, damage):
    pod = pod_with({})
    other = volume_of(manifests(submit(write(folder, {"train.py": "print('two')"}), "--dry-run")))["part-000"]
    write(pod.root, {"steadystep/archive/part-000": other[:50] if damage == "cut short" else other})
    assert "do not hold the code that was submitted" in pod.failure()
    assert not (pod.root / "steadystep/job/code").exists()
