"""The measuring part of `make test-gpu`, on the CPU, so that it still runs when a GPU comes."""

import re
from pathlib import Path

from support.jobs import finish, start

SCRIPT = Path(__file__).parents[2] / "benchmarks/peers/on_one_gpu.py"


def test_the_report_has_its_figures_and_says_that_they_are_not_a_gpus(python, tmp_path):
    finish(start([*python, str(SCRIPT), "--no-tests", "--report", str(tmp_path / "report.md")]), tmp_path)

    report = (tmp_path / "report.md").read_text()
    assert "No GPU was found" in report
    assert re.search(r"with plain DDP: \d+\.\d\d of its speed", report)
    assert re.findall(r"\| ([a-z ]+) \| \d+\.\d+ \|", report) == ["step", "grow", "kill a worker", "shrink"]
