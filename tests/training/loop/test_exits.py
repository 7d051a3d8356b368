"""Ways out of the loop under plain python, where no agent sees the exit code."""

import json
import textwrap

import pytest

from support.jobs import finish, start

HEAD = """
import contextlib, io, itertools, os, sys
import torch, tqdm
import steadystep

model = torch.nn.Linear(2, 1)
run = steadystep.Run(
    model, torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(8, 2), global_batch_size=4, steps=6, output_dir="out"
)

def train():
    return run.train(lambda model, batch: model(batch).square().mean())

def relayed(steps):
    for step in steps:
        yield step
"""
WRAPPED = ["train()", "enumerate(train())", "relayed(train())", "(kept := train())", "(bar := tqdm.tqdm(train()))"]


@pytest.fixture
def ending(tmp_path, python):
    def run(source, expect=0):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(source))
        finished = finish(start([*python, "train.py"], cwd=tmp_path), tmp_path / "out", expect)
        marker = finished.output / "completed.json"
        assert (finished.output / "model.pt").exists() == marker.exists(), finished.text
        return json.loads(marker.read_text())["step"] if marker.exists() else None

    return run


@pytest.mark.parametrize("steps", WRAPPED)
def test_a_break_saves_the_model_at_once_and_a_clean_exit_completes_the_run(ending, steps):
    below = "assert os.path.exists('out/model.pt') and not os.path.exists('out/completed.json')"
    assert ending(f"for _ in {steps}:\n    break\n{below}") == 1


@pytest.mark.parametrize("steps", WRAPPED)
def test_an_exception_is_no_break(ending, steps):
    assert ending(f"for _ in {steps}:\n    int('x')", expect=1) is None


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("for _ in train():\n    sys.exit(0)", 0),
        ("for _ in train():\n    break\nint('x')", 1),
        ("try:\n    for _ in train():\n        int('x')\nexcept ValueError:\n    sys.exit(3)", 3),
    ],
)
def test_nor_is_any_other_unclean_end(ending, source, code):
    assert ending(source, expect=code) is None


@pytest.mark.parametrize("after", ["pass", "break"])
def test_stop_completes_the_run_whatever_follows(ending, after):
    source = f"for step in train():\n    if step.number == 2:\n        run.stop()\n        {after}\nint('x')"
    assert ending(source, expect=1) == 2


def test_steps_can_be_taken_a_few_at_a_time(ending):
    source = """
        steps = train()
        taken = [list(itertools.islice(steps, 2)), [next(steps)], list(steps)]
        assert [[step.number for step in some] for some in taken] == [[1, 2], [3], [4, 5, 6]]
    """
    assert ending(source) == 6


def test_a_run_goes_on_after_a_break_once_its_marker_is_deleted(ending, tmp_path):
    ending("for _ in train():\n    break")
    (tmp_path / "out/completed.json").unlink()
    assert ending("assert [step.number for step in train()] == [2, 3, 4, 5, 6]") == 6
