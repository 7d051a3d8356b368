import re
from pathlib import Path

import pytest

from support.command_line import steadystep
from support.jobs import finish, run_command, start

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["accelerate", "transformers", "lightning"])
def test_an_example_is_the_same_experiment_through_relaunches(name, tmp_path, python_with_frameworks):
    def run(output, resize=None):
        command = [*python_with_frameworks, *run_command("job.yaml", tmp_path / output, resize)]
        return start(command, cwd=EXAMPLES / name), tmp_path / output

    fixed, resized = (finish(*started) for started in [run("fixed"), run("resized", "10:2,24:4,30:2")])

    assert resized.column("worldSize") == [1] * 10 + [2] * 14 + [4] * 6 + [2] * 18
    assert steadystep("compare", fixed.output, resized.output).code == 0
    assert re.findall(r"resized after step (\d+): (\d) -> (\d)", resized.text) == [
        ("10", "1", "2"),
        ("24", "2", "4"),
        ("30", "4", "2"),
    ]
    assert resized.log[-1]["loss"] < 0.6 * resized.log[0]["loss"]
    assert "steadystep: warning" not in resized.text
