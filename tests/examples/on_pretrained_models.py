"""The examples that fine-tune real models, as they ship. They take minutes, so `make test-examples` runs them."""

import re
from pathlib import Path

import pytest

from support.jobs import finish, run_command, start

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "resize", "figure", "better"),
    [("chat", "3:3,6:2", r"held-out loss ([\d.]+)", min), ("embeddings", "5:3,10:2", r"'found': ([\d.]+)", max)],
)
def test_it_does_better_on_held_out_data_and_equals_a_fixed_run(tmp_path, name, resize, figure, better):
    def run(output, resize=None):
        return finish(start(run_command("job.yaml", tmp_path / output, resize), cwd=EXAMPLES / name), tmp_path / output)

    fixed, resized = run("fixed"), run("resized", resize)

    before, after = map(float, re.findall(figure, resized.text))
    print(f"{name}: from {before} to {after}")
    assert better(before, after) == after != before
    assert set(resized.column("worldSize")) == {1, 2, 3}
    assert resized.weight_bytes == fixed.weight_bytes
    assert "steadystep: warning" not in resized.text
