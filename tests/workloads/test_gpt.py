import json
import math
import re
import signal
import subprocess
import sys

import pytest
import torch

from steadystep.workloads.gpt.model import GPT
from support.jobs import finish, start

SMALL = ["--layers", "1", "--width", "32", "--context", "16"]


def gpt(python, *flags):
    command = [*python, "-m", "steadystep.workloads.gpt", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True)


def held_out_losses(output):
    return {label: float(loss) for label, loss in re.findall(r"^(.+): held-out loss (\S+)$", output, re.MULTILINE)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--width", "30"], "--width 30 must be a multiple of --heads 4"),
        (["--width", "4" + "0" * 30], "--layers 2 and --context 64 make a model that does not fit in this machine"),
        (["--layers", "0"], "--layers: '0' is not a whole number of at least 1"),
        (["--dropout", "1"], "--dropout: '1' is not a number of at least 0 and below 1"),
        (["--learning-rate", "nan"], "--learning-rate: 'nan' is not a number above 0"),
        (["--steps", "1", "--epochs", "1"], "--steps or --epochs, not both"),
        (["--data", "absent.txt"], "absent.txt: No such file"),
    ],
)
def test_a_mistake_is_one_line_and_comes_before_torch_is_imported(flags, message):
    result = gpt([sys.executable, "-X", "importtime"], *flags)
    lines = result.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    (error,) = (line for line in lines if not line.startswith("import time:"))
    assert result.returncode == 2
    assert message in error
    assert "argparse" in imported
    assert "torch" not in imported


def test_a_prediction_depends_only_on_earlier_bytes():
    model = GPT(layers=2, width=16, heads=2, context=6, dropout=0)
    first, second = model(torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 5, 6]]))
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[4], second[4])


def test_it_learns_the_default_corpus_and_keeps_another_experiment_out_of_its_folder(tmp_path, python):
    result = gpt(python, "--steps", 60, "--eval-every", 30, "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    losses = held_out_losses(result.stdout)
    assert "Data: Python's language reference\n120,576 parameters" in result.stdout
    assert losses["final"] == losses["step 60"] < losses["step 30"] < 0.7 * math.log(256)

    other = gpt(python, "--steps", 60, "--global-batch-size", 16, "--output", tmp_path)
    assert other.returncode == 2
    assert re.fullmatch(r"error: .*32.*16.*\n", other.stderr)


def test_other_flags_or_text_do_not_resume_a_run(tmp_path, python):
    text = tmp_path / "a.txt"
    same = [*SMALL, "--steps", 2, "--data", text, "--output", tmp_path / "output"]

    def resume(*flags, phrase="one text. "):
        text.write_text(phrase * 50)
        return gpt(python, *same, *flags)

    assert resume().returncode == 0
    for other, words in [
        (resume("--learning-rate", 0.001), "--learning-rate 0.003, but this one has 0.001"),
        (resume(phrase="the next. "), "began with text of SHA-256"),
        (resume("--width", 16), "size mismatch for tokens.weight"),
    ]:
        assert other.returncode == 2
        assert re.fullmatch(f"(steadystep: warning: .*\n)?error: .*{words}.*\n", other.stderr)
    assert resume().returncode == 0


def test_ctrl_c_saves_the_step(tmp_path):
    process = start([sys.executable, "-m", "steadystep.workloads.gpt", *SMALL, "--epochs", "999", "--output", tmp_path])
    assert any("parameters" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    stopped = finish(process, tmp_path, 128 + signal.SIGTERM)
    assert stopped.checkpoints == [len(stopped.log)]


def test_it_trains_on_the_users_records_for_whole_epochs(tmp_path, python):
    data = tmp_path / "data.jsonl"
    data.write_text((json.dumps({"body": "the same line again and again!"}) + "\n") * 101 + '{"body": null}')
    flags = ["--data", data, "--text-field", "body", "--epochs", 3, "--global-batch-size", 10, "--dropout", 0.1]
    result = gpt(python, *SMALL, *flags, "--precision", "bf16", "--learning-rate", 0.01, "--output", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("warning: passed over 1 record with no text in 'body'") == 1
    steps = [json.loads(line) for line in (tmp_path / "run" / "steps.jsonl").read_text().splitlines()]
    assert [step["samples"] for step in steps] == ([10] * 19 + [1]) * 3
    assert {step["lr"] for step in steps} == {0.01}
    assert held_out_losses(result.stdout)["final"] < 1.5
