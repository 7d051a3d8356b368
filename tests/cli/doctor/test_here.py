"""`steadystep doctor` on this machine."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from support.command_line import steadystep
from support.fake_gpus import with_nvidia_smi
from support.jobs import ON_CPU, STEADYSTEP, wait_until


@pytest.fixture
def doctor(python, tmp_path):
    """Starts one. Whatever becomes of it, it must leave no file and no process."""
    (temporary := tmp_path / "tmp").mkdir()

    def start(*options, env=None):
        variables = os.environ | ON_CPU | {"TMPDIR": str(temporary)} | (env or {})
        command = [*python, STEADYSTEP, "doctor", *options]
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def survivors():
        return [one for one in psutil.process_iter(["cwd"]) if str(temporary) in (one.info["cwd"] or "")]

    yield start
    wait_until(lambda: not survivors())
    assert list(temporary.glob("steadystep*")) == []


def report_of(process, expect):
    out, err = process.communicate()
    assert process.returncode == expect, out + err
    report = json.loads(out)
    assert report["passed"] == (expect == 0)
    return report, {finding["check"]: finding for finding in report["findings"]}


def test_it_passes(doctor, tmp_path):
    (storage := tmp_path / "storage").mkdir()
    report, found = report_of(doctor("-o", "json", "--folder", storage), expect=0)

    assert {found[check]["status"] for check in ("torch", "ports", "storage", "renames", "transport")} == {"ok"}
    assert (found["device"]["status"], found["transport"]["facts"]["backend"]) == ("warning", "gloo")
    assert found["transport"]["facts"]["busGBps"] > 0
    assert found["shm"]["facts"]["freeMiB"] > 0
    assert found["training"]["facts"]["worldSizes"] == [1, 2, 1, 2, 1]
    resized, fixed = found["training"]["facts"]["weightsSha256"]
    assert resized == fixed
    assert report["output"] == list(storage.iterdir()) == []


@pytest.mark.parametrize("listed", [["GPU-a"], []], ids=["that torch does not find", "whose driver does not answer"])
def test_it_names_a_missing_device(doctor, tmp_path, listed):
    out, _ = (process := doctor(env=with_nvidia_smi(tmp_path, *listed))).communicate()

    assert process.returncode == 1
    assert out.count("device     failed   no GPU was found.") == 1
    assert "What to do: " in out.partition("no GPU was found.")[2].partition("compiler")[0]
    assert "training   skipped" in out
    assert out.endswith("Failed: device.\n")


def test_it_gives_up_in_time(doctor):
    _, found = report_of(doctor("-o", "json", "--timeout=1"), expect=1)  # it sleeps for longer between its looks

    assert found["job"]["message"] == "not finished in 1 s"
    assert "--timeout" in found["job"]["advice"]


def test_ctrl_c_ends_all_that_it_has_started(doctor, tmp_path):
    process = doctor()
    wait_until(lambda: list(tmp_path.glob("tmp/*/run/steps.jsonl")))
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()

    assert (process.returncode, out) == (130, "")
    assert "Traceback" not in err


@pytest.mark.unit
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--claim=runs", "--claim: needs --cluster"),
        ("--gpus=0 --folder=/no/such/folder", "--folder: /no/such/folder"),
        ("--cluster --folder=.", "--folder: is for this machine"),
        ("--cluster --claim=a/b", "not the name of a claim"),
        ("--cluster --claim=runs --storage-class=nfs", "--storage-class: is for a new claim"),
        ("--cluster --job=/no/such/file", "cannot be read"),
    ],
)
def test_a_wrong_option_is_named(options, words, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    outcome = steadystep("doctor", *options.split())
    assert outcome.code == 2
    assert words in outcome.err
