import shlex

import pytest

from steadystep_operator.api.template import BUNDLED_COMMAND, Container, PodTemplate, command_problem

pytestmark = pytest.mark.unit


def trainer(*containers):
    return PodTemplate.model_validate({"spec": {"containers": list(containers)}}).trainer_container()


def test_the_trainer_is_the_container_of_that_name_else_the_first():
    assert trainer({"name": "proxy", "image": "a"}, {"name": "trainer", "image": "b"}).image == "b"
    assert trainer({"name": "main", "image": "a"}, {"name": "proxy", "image": "b"}).image == "a"


def test_without_an_image_or_a_command_the_bundled_trainer_runs():
    assert trainer().argv == list(BUNDLED_COMMAND)
    assert trainer({"name": "trainer", "args": ["--layers", "2"]}).argv == [*BUNDLED_COMMAND, "--layers", "2"]


def test_an_image_needs_a_command():
    assert "command: required" in command_problem(trainer({"name": "trainer", "image": "lm", "args": ["train.py"]}))


@pytest.mark.parametrize(
    ("line", "launcher"),
    [
        ("torchrun --nproc-per-node 8 train.py", "torchrun"),
        ("/opt/conda/bin/torchrun train.py", "torchrun"),
        ("python3.12 -u -m torch.distributed.run train.py", "torch.distributed.run"),
        ("accelerate launch train.py", "accelerate launch"),
        ("env A=1 uv run deepspeed train.py", "deepspeed"),
        ("bash -ec 'cd /app && exec mpirun python train.py'", "mpirun"),
    ],
)
def test_a_launcher_is_named(line, launcher):
    first, *rest = shlex.split(line)
    assert f"{launcher} is a launcher" in command_problem(Container(command=[first], args=rest))


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --engine deepspeed",
        "python train.py -m torch.distributed.run",
        "python -m deepspeed_examples.train",
        "sh -c 'pip install deepspeed && python train.py'",
    ],
)
def test_a_launchers_name_elsewhere_is_no_problem(line):
    assert command_problem(Container(command=shlex.split(line))) is None
