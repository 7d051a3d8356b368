import subprocess
import sys

import pytest

from steadystep.agent.commands import PythonCommand, python_command


@pytest.mark.parametrize(
    ("command", "read"),
    [
        ("python train.py -u", PythonCommand("train.py", False, ["-u"])),
        ("/opt/bin/python3.12 -u -m pkg.train a", PythonCommand("pkg.train", True, ["a"])),
        ("python -O train.py", None),
        ("python", None),
        ("sh -c python", None),
    ],
)
def test_only_a_plain_python_command_runs_in_a_fork(command, read):
    assert python_command(command.split()) == read


def test_libraries_are_imported_up_to_where_the_script_sets_its_env(tmp_path):
    lines = ["import colorsys, missing", "from own import x", "import os", "os.environ['A'] = '1'", "import wave"]
    (tmp_path / "train.py").write_text("\n".join(lines))
    (tmp_path / "own.py").write_text("from sched import scheduler\nimport train\nraise SystemExit\n")
    probe = "from steadystep.relaunch.preloading import *; preload(['python', sys.argv[1]]); print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", probe, tmp_path / "train.py"], text=True).split()
    assert {"colorsys", "sched", "own", "wave", "torch"}.intersection(modules) == {"colorsys", "sched"}
