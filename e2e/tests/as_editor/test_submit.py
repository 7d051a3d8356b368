"""From a folder to a model in hand."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from cli.submission.folders import wheel, write
from e2e.harness.locations import CACHE, REPOSITORY
from e2e.harness.programs import wait_for
from e2e.tests.jobs import Job


def name_of(block):
    return re.match(r"# (\S+)\n", block)[1]


ROUND_TRIP = (REPOSITORY / "docs/quick-start.md").read_text().partition("\n## Write")[2].partition("\n## Next")[0]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", ROUND_TRIP, re.DOTALL)
FILES = {name_of(text): text for language, text in BLOCKS if language != "sh"}
CLAIM, JOB = yaml.safe_load_all(FILES["job.yaml"])
SUBMIT = "steadystep submit job.yaml --workdir ."
REQUIREMENTS = {
    "requirements.txt": "--no-index\n--find-links wheels\ngreeting==1.0\n",
    **wheel("greeting", {"greeting.py": "WORD = 'hello'"}, "torch"),
}
FLAWED = """\
    time.sleep(0.05)  # so that it outlasts what the test does meanwhile
    if step.world_size == 2 and step.number > 60:
        raise ZeroDivisionError("a bug")
"""


def script(version, body=""):
    """The quick start's, which ends in its loop."""
    return f"import time, greeting\nprint(greeting.WORD, 'from version {version}')\n{FILES['train.py']}{body}"


def job_file(name, **spec):
    return yaml.safe_dump(JOB | {"metadata": {"name": name}, "spec": JOB["spec"] | spec})


@pytest.fixture(scope="module")
def shell(restricted, editors_kubeconfig, pytestconfig):
    if storage_class := pytestconfig.getoption("storage_class"):
        restricted.create(CLAIM | {"spec": CLAIM["spec"] | {"storageClassName": storage_class}})
    variables = {
        **os.environ,
        "KUBECONFIG": str(editors_kubeconfig),
        "KUBECACHEDIR": str(CACHE / "kubectl"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def run(folder, commands, expect=0):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(["sh", "-ec", commands], cwd=folder, env=variables, timeout=300, **output)
        print(f"$ {commands}\n{done.stdout}")
        assert done.returncode == expect, done.stdout + restricted.access.describe(restricted.name)
        return done.stdout

    return run


def test_the_quick_start_word_for_word(shell, tmp_path):
    said = ""
    for language, text in BLOCKS:
        if language == "sh":
            said += shell(tmp_path, text)
        else:
            write(tmp_path, {name_of(text): text})
    assert re.search(r"^\[lm-\S+\] step 300: loss", said, re.MULTILINE)
    assert "lm has succeeded." in said
    assert float(re.search(r"^accuracy (\S+)$", said, re.MULTILINE)[1]) > 0.9
    # Neither of the two outputs that now lie in the folder makes it other code.
    (tmp_path / "predict.py").unlink()
    assert "lm has succeeded already, with this code" in shell(tmp_path, SUBMIT)


def test_a_joiner_runs_the_frozen_code_and_a_retry_the_mended_one(shell, restricted, tmp_path):
    checkpoint = {"claimName": CLAIM["metadata"]["name"], "everySteps": 50}
    document = job_file("frozen", replicas=1, backoffLimit=0, duration={"steps": 1500}, checkpoint=checkpoint)
    files = {"job.yaml": f"{yaml.safe_dump(CLAIM)}---\n{document}", "train.py": script(1, FLAWED), **REQUIREMENTS}
    shell(write(tmp_path, files), SUBMIT)
    job = Job(restricted, "frozen")
    job.wait_until_training(1)

    write(tmp_path, {"train.py": script(2)})
    assert "frozen is under way, and the code has changed" in shell(tmp_path, SUBMIT, expect=2)
    shell(tmp_path, "kubectl scale tj frozen --replicas 2")
    said = shell(tmp_path, "steadystep logs frozen --follow --exit-status", expect=1)
    assert len(set(re.findall(r"^\[(\S+)\] hello from version 1$", said, re.MULTILINE))) == 2
    assert "version 2" not in said

    said = shell(tmp_path, f"{SUBMIT} --follow")
    assert "Retrying frozen, as attempt 2. It goes on from its newest checkpoint" in said
    assert "This run now mixes two versions" in said
    assert "hello from version 2" in said
    assert "ZeroDivisionError" not in said, "the failed attempt's log is not shown again"
    assert job.status()["step"] == 1500

    def code():
        return restricted.get("configmaps", "--selector=steadystep.dev/job=frozen")["items"]

    assert len(code()) == 2
    job.delete()
    wait_for("its code to go with it", lambda: not code())


def test_the_other_strategies_run_the_folder_and_a_failed_install_fails_the_job(shell, tmp_path):
    def follow(name, files, expect=0, **spec):
        document = job_file(name, replicas=1, duration={"steps": 20}, checkpoint={}, **spec)
        return shell(write(tmp_path / name, {"job.yaml": document, **REQUIREMENTS, **files}), f"{SUBMIT} -f", expect)

    with ThreadPoolExecutor() as pool:
        plain = {"train.py": "import greeting, os\nprint(greeting.WORD, 'as', os.getuid())"}
        relaunch = pool.submit(follow, "relaunch", {"train.py": script(1)}, resizeStrategy="Relaunch")
        recreate = pool.submit(follow, "recreate", plain, resizeStrategy="Recreate")
        broken = pool.submit(follow, "broken", plain | {"requirements.txt": "--no-index\nabsent==1.0\n"}, expect=1)
    assert "hello from version 1" in relaunch.result()
    assert "hello as 65532" in recreate.result()
    assert re.search(r"broken has failed\. CannotRun: .*requirements\.txt could not be installed", broken.result())
    assert "No matching distribution found for absent==1.0" in broken.result()
