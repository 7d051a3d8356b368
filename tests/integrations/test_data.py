"""Streams and samplers in the frameworks, through a resize, beside a plain loop on the samples that the log names."""

from pathlib import Path

import pytest
import torch
from torch import nn

from support.command_line import steadystep
from support.training import Lab

JOB = {"resizeStrategy": "Relaunch", "duration": {"steps": 8}, "learningRate": {"schedule": "Constant", "peak": 0.05}}


def plain_weight(batches):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        points, layer = torch.randn(24, 3, dtype=torch.float64), nn.Linear(3, 1, dtype=torch.float64)
    optimizer = torch.optim.SGD(layer.parameters(), 0.05)
    for numbers in batches:
        optimizer.zero_grad()
        layer(points[numbers]).square().mean().backward()
        optimizer.step()
    return layer.weight.detach()


def numbers_of(run, step):
    places = [
        list(map(int, line.split())) for line in steadystep("samples", run.output, "--step", step).out.splitlines()
    ]
    return [place[-1] + 8 * sum(place[:-1]) for place in places]  # a shard has 8


@pytest.mark.parametrize(
    ("framework", "data"),
    [
        ("accelerate", "stream"),
        ("transformers", "hugging face"),
        ("transformers", "hugging face, not dispatched"),  # as TRL has it
        ("transformers", "by length"),
        ("transformers", "weighted"),
        ("lightning", "stream"),
        ("lightning", "weighted"),
    ],
)
def test_a_resize_changes_nothing(tmp_path, python_with_frameworks, framework, data):
    lab = Lab(tmp_path, python_with_frameworks, str(Path(__file__).with_name("data_scripts.py")))
    run = lab.run({"framework": framework, "data": data}, 6, 2, resize="3:2", **JOB)

    batches = [numbers_of(run, step) for step in range(1, 9)]
    torch.testing.assert_close(next(iter(run.weights.values())), plain_weight(batches))
    assert run.column("worldSize") == [1] * 3 + [2] * 5
    assert "steadystep: warning" not in run.text
    seen = [number for batch in batches for number in batch]
    if data == "weighted":
        assert (len(seen), {number % 2 for number in seen}) == (44, {0})
    else:
        assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))
    if data == "by length":
        assert all(len({number % 5 for number in batch}) <= 2 for batch in batches)
